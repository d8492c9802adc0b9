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
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 100}

stages:
  warm:
    kind: sft
    steps: 48
    batch_size: 4
    optim: {lr: 6e-4, warmup: 4, decay: linear}
    demonstrations:
      # Imperfect on purpose: on most two-hop questions it repeats its first search, and so answers wrongly.
      teacher: {name: scripted, stop_early: 0.5}
      min_reward: null
  rl:
    kind: rl
    steps: 6
    batch_size: 8
    group_size: 4
    sampling: {temperature: 0.8}
    optim: {lr: 3e-5}
    capo: {mode: units, probe_rollouts: 1}
