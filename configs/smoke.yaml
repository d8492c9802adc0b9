# SFT, CAPO, checkpoints and evaluation on a tiny random model: offline, in seconds. It learns the format only.
out: runs/smoke
model: tiny
precision: fp32
data:
  train: toy:train?size=10&hops=2
  test: toy:test?size=10&hops=2
  corpus: toy:corpus?size=10
  sample: 8
harness: {name: central, actions: [delegate, finish], researcher: lookup, k: 1, turns: 3, retries: 0}
budget: {context: 1024, reply: 24}
memory: {pool_tokens: 8192}

stages:
  warm:
    kind: sft
    steps: 60
    batch_size: 2
    optim: {lr: 6e-3, warmup: 4, decay: linear}
    checkpoints: {every: 30}
  rl:
    kind: rl
    steps: 4
    batch_size: 2
    group_size: 4
    loss: {kl: 0.01}
    optim: {lr: 1e-4}
    capo: {mode: units, probe_rollouts: 1, probe_reward: -1}  # this model is never right: probe every episode
    checkpoints: {every: 2}
