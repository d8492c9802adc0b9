# s3 on the toy world's two-hop questions: a warm start, then PPO on Gain Beyond RAG under a frozen generator.
out: runs/s3_cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: toy:train?min_hops=2&hops=2
  test: toy:test?min_hops=2&hops=2
  corpus: toy:corpus
  sample: 100
harness: {name: s3.py:searcher, k: 2, select: 2, turns: 1, rag_k: 2}
budget: {context: 1024, reply: 40, observation: 400}
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 100}

stages:
  warm:
    kind: sft
    steps: 30
    batch_size: 4
    optim: {lr: 2e-4, warmup: 4, decay: linear}
    reward: span
    # A model this small cannot answer from passages untrained, so the generator learns here too.
    roles: {generator: policy}
    demonstrations:
      # Imperfect on purpose: its second search mostly just repeats the question.
      teacher: {name: s3.py:scripted, k: 2, repeat: 0.6}
      min_reward: null
  rl:
    kind: rl
    steps: 6
    batch_size: 12
    group_size: 1
    roles: {generator: frozen}  # the warm start's weights
    tasks: {name: s3.py:rag_misses, rag_k: 2, limit: 72}
    reward: s3.py:gain
    critic: {lr: 1e-5, warmup: 1}
    optim: {lr: 2e-5}
