async def varied(task, episode, env):
    return sum(episode.trained_calls[0].sampled_ids) % 5 / 4
