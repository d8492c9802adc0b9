# MaskSearch on the toy world: RAMP by SFT and DAPO, then the same two on downstream questions.
out: runs/masksearch_cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {corpus: toy:corpus, sample: 100}
budget: {context: 1024, reply: 40, observation: 256}
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 100}
reward: ramp.py:reward

# DAPO, for the rl stages.
batch_size: 4
group_size: 4
sampling: {temperature: 0.8}
optim: {lr: 2e-5}
loss: {clip_high: 0.28}
refills: 1
overlong: {limit: 80, buffer: 30}

stages:
  ramp_sft:
    <<: &ramp
      data: {train: "ramp.py:from_corpus?limit=1500", split: {test: 0.1}}
      harness: {name: ramp.py:fill, k: 1, turns: 2}
      tasks: ramp.py:curriculum
    kind: sft
    steps: 20
    optim: {lr: 2e-4, warmup: 2, decay: linear}
  ramp_rl:
    <<: *ramp
    steps: 4
  qa_sft:
    <<: &qa
      data: {train: "toy:train?hops=2", test: "toy:test?hops=2"}
      harness: {name: search, k: 1, turns: 3}
    kind: sft
    steps: 30
    optim: {lr: 2e-4, warmup: 2, decay: linear}
  qa_rl:
    <<: *qa
    steps: 2
