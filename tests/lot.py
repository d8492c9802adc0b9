"""A reward for runs of the random tiny model, which must vary for a stage to make an update."""


async def reward(task, episode, env):
    return env.seed % 101 / 100
