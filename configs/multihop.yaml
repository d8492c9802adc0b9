# RL on real multi-hop questions, on a CPU; see docs/multihop.md. `make multihop DATA=FILE` prepares the data.
# For files of your own, set data.train, data.test and data.corpus.
# The score is retrieval_recall. The searcher gives no answer, so em and f1 are 0 until a reader gives one.
out: runs/multihop
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: {train: "toy:train?hops=2", test: "toy:test?hops=2", corpus: toy:corpus}
harness: {name: multihop.py:searcher, head_start: false, view: 90}
# A search for a name finds its page or, failing that, favours passages that mention it.
retriever: {title_depth: 100, mention_weight: 1.5}
reward: evidence
budget: {context: 1024, reply: 20}
# These two lines trade time for memory.
memory: {pack_nodes: 1536, pack_positions: 384, pack_keys: 65536, huge_pages: false, release_every: 1}
optim: {activation_checkpointing: true}

stages:
  warm:
    kind: sft
    steps: 84
    batch_size: 12
    optim: {lr: 1.5e-4, warmup: 4, decay: linear}
    # Names that have a page. No label writes or filters a demonstration.
    demonstrations:
      teacher: {name: multihop.py:link_teacher, more: 0.2}
      tasks: 1008
      samples: 1
      min_reward: null
  rl:
    kind: rl
    steps: 140
    batch_size: 8
    group_size: 16
    tasks: multihop.py:distinct
    advantage: {name: by_turn, outcome: 0, negative: 0}
    optim: {lr: 5e-5, warmup: 4, decay: linear, betas: [0.9, 0.99]}
    checkpoints: {every: 20}
