# What the quickstart's agent is measured against: answering with no search, and from one search.
# Each gets a warm start of its own, so that it knows the form of an answer.
out: runs/baselines
model: &model HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: toy:train?min_hops=2&hops=2
  test: toy:test?min_hops=2&hops=2
  corpus: toy:corpus
  sample: 200
budget: {context: 1024, reply: 8, observation: 300}
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 100}
kind: sft
batch_size: 4
optim: {lr: 2e-4, warmup: 2, decay: linear}

stages:
  direct: {harness: direct, steps: 6}
  rag: {harness: {name: rag, k: 3}, steps: 14, model: *model}
