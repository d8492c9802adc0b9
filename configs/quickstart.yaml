# A central agent on the toy world: a warm start from scripted demonstrations, then GRPO with CAPO.
out: runs/quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: toy:train?hops=2
  test: toy:test?hops=2
  corpus: toy:corpus
  sample: 200
harness: {name: central, actions: [delegate, finish], researcher: lookup, k: 1, turns: 3, retries: 0}
budget: {context: 1024, reply: 48, observation: 300}
memory: {pack_positions: 768, episodes: 100}

stages:
  warm:
    kind: sft
    steps: 45
    batch_size: 5
    optim: {lr: 2e-4, warmup: 5, decay: linear}
    demonstrations:
      # Imperfect on purpose: most multi-hop demonstrations give up after one search, which RL must unlearn.
      teacher: {name: scripted, stop_early: 0.6}
      min_reward: null
  rl:
    kind: rl
    steps: 14
    batch_size: 8
    group_size: 4
    optim: {lr: 3e-5, warmup: 2}
    capo: {mode: units, probe_rollouts: 1}
