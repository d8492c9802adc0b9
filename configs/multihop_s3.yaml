# s3 on real questions: multihop_short.yaml's searcher and warm start, then PPO on Gain Beyond RAG.
# `python benchmarks/s3_recipe.py DATA` serves the generator, trains, and compares with RAG. See docs/results.md.
extends: multihop_short.yaml
out: runs/multihop_s3

stages:
  rl:
    harness: {answer: true}
    roles:
      generator: {url: "http://127.0.0.1:8001/v1", model: google/flan-t5-base, concurrency: 32, timeout: 600}
    budget: {observation: 384}  # of three passages, as the generator reads them
    tasks: {name: multihop.py:bridged_misses, rag_k: 3, limit: 400}
    reward: s3.py:gain
    advantage: grpo  # the default, in place of by_turn: the critic gives the advantages
    steps: 32
    group_size: 8  # the paper has 1, but a question's episodes share its prompt, and often their passages
    critic: {lr: 3e-5}
    optim: {lr: 3e-5}
    checkpoints: {every: 8}
