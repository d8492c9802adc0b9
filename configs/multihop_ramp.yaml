# multihop_short.yaml after MaskSearch's pre-training: RAMP by DAPO, after the SFT that so small a model needs.
# See docs/results.md. A plain data.train would replace RAMP's tasks too, so give files of your own as
#   data.corpus=FILE stages.{warm,rl}.data.train=FILE stages.{warm,rl}.data.test=FILE
out: runs/multihop_ramp
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "toy:train?hops=2", test: "toy:test?hops=2", corpus: toy:corpus}
harness: multihop.py:searcher
reward: evidence
budget: {context: 1024, reply: 20}
memory: {pack_nodes: 1536, pack_positions: 768, pack_keys: 65536}

stages:
  ramp_sft:
    <<: &ramp
      data: {train: "ramp.py:from_corpus?limit=2000&max_masks=2", test: null, split: {test: 0.05}}
      harness: {name: ramp.py:fill, k: 1, turns: 2}
      tasks: ramp.py:curriculum
      reward: ramp.py:reward
      budget: {reply: 32, observation: 256}
    kind: sft
    steps: 32
    batch_size: 8
    optim: {lr: 1.5e-4, warmup: 4, decay: linear}
    demonstrations: {teacher: {name: scripted, queries: [title]}, tasks: 400}
  ramp_rl:
    <<: *ramp
    steps: 16
    batch_size: 6
    group_size: 8
    refills: 1
    loss: {clip_high: 0.28}
    overlong: {limit: 64, buffer: 16}
    optim: {lr: 2e-5}

  # As in multihop_short.yaml, whose own stages `extends` would put first.
  warm:
    kind: sft
    steps: 56
    batch_size: 12
    optim: {lr: 1.5e-4, warmup: 4, decay: linear}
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
