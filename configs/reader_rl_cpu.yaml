# RL with no warm start and no gold evidence: GRPO on F1 teaches the instruct model to answer from one passage.
# Set data.train, data.test and data.corpus. eval.py with model=... scores the model that it starts from.
out: runs/reader_rl_cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "toy:train?hops=1", test: "toy:test?hops=1", corpus: toy:corpus}
harness: {name: rag, k: 1}
budget: {context: 1024, reply: 24, observation: 320}
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 64}

stages:
  rl:
    steps: 32
    batch_size: 6
    group_size: 16
    optim: {lr: 3e-5}
