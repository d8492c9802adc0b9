# A central agent on the toy world's two-hop questions: a warm start, then GRPO with CAPO.
out: runs/quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: toy:train?min_hops=2&hops=2
  test: toy:test?min_hops=2&hops=2
  corpus: toy:corpus
  sample: 200
harness: {name: central, actions: [delegate, finish], researcher: lookup, k: 1, turns: 3, retries: 0}
budget: {context: 1024, reply: 48, observation: 300}
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 100}

stages:
  warm:
    kind: sft
    steps: 56
    batch_size: 4
    optim: {lr: 2e-4, warmup: 4, decay: linear}
    demonstrations:
      # Imperfect on purpose: most demonstrations give up after one search, which RL must unlearn.
      teacher: {name: scripted, stop_early: 0.72}
      min_reward: null
  rl:
    kind: rl
    steps: 24
    batch_size: 8
    group_size: 4
    sampling: {temperature: 0.8}
    optim: {lr: 2e-5, decay: linear}
    capo: {mode: units}
