# Harness-RL on a CPU: a central agent learns to answer multi-hop questions through a frozen researcher.
# See docs/harness-rl.md. Set data.train, data.test and data.corpus, or run `make harness-rl DATA=FILE`.
out: runs/harness_rl_cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: toy:train, test: toy:test, corpus: toy:corpus}
harness:
  name: central
  prompt: Answer the question.
  specialists: {researcher: researcher.py:read, reporter: null}
  tags: true
  turns: 4
  retries: 0
retriever:
  reranker: cross-encoder/ms-marco-MiniLM-L6-v2
  rerank_depth: 8
  rerank_precision: auto
  max_tokens: 128
budget: {context: 1024, reply: 56}
memory: {pack_nodes: 1536, pack_positions: 512, pool_tokens: 16384}

stages:
  warm:
    kind: sft
    steps: 100
    batch_size: 10
    tasks: {name: with_steps, limit: 1000, longest: 2}
    optim: {lr: 2e-4, warmup: 4, decay: linear}
    demonstrations: {teacher: {name: steps, whole: 0.5}, min_reward: null}
  rl:
    kind: rl
    steps: 25
    batch_size: 16
    group_size: 4
    sampling: {temperature: 0.9}
    process_weight: 0
    optim: {lr: 1e-4, warmup: 2, decay: linear}
    capo: {mode: units, probe_rollouts: 1}
    checkpoints: {every: 5}
