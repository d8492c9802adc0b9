# A smaller multihop.yaml, on which docs/results.md compares the papers' methods: plain BM25, a shorter view,
# a teacher that knows no page's name, and 40 steps.
# For files of your own, set data.train, data.test and data.corpus.
out: runs/multihop_short
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "toy:train?hops=2", test: "toy:test?hops=2", corpus: toy:corpus}
harness: multihop.py:searcher
reward: evidence
budget: {context: 1024, reply: 20}
memory: {pack_nodes: 1536, pack_positions: 768, pack_keys: 65536}

stages:
  warm:
    kind: sft
    steps: 56
    batch_size: 12
    optim: {lr: 1.5e-4, warmup: 4, decay: linear}
    # A fixed rule, and random names. No label writes or filters a demonstration.
    demonstrations: {teacher: multihop.py:teacher, tasks: 336, samples: 2, min_reward: null}
  rl:
    kind: rl
    steps: 40
    batch_size: 8
    group_size: 12
    tasks: multihop.py:bridged
    advantage: {name: by_turn, outcome: 0, negative: 0}
    optim: {lr: 8e-5, warmup: 4, decay: linear, betas: [0.9, 0.99]}
    checkpoints: {every: 20}
