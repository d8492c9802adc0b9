# MaskSearch with a 7B model: RAMP by SFT and DAPO, then DAPO on HotpotQA. See docs/masksearch.md.
# Of eight 80 GB GPUs it trains on four. The rest have a Search-R1 retriever, and the teacher's and judge's endpoint.
# The paper's arms use one RAMP stage: masksearch_rl.yaml is its best, and stages.ramp_rl=null is SFT then RL.
# Step counts, batch sizes and learning rates are ours, not the paper's.
out: runs/masksearch
model: Qwen/Qwen2.5-7B-Instruct
device: cuda
data:
  corpus: hf://datasets/PeterJinGo/wiki-18-corpus/wiki-18.jsonl.gz
  train: ramp.py:from_corpus?limit=100000
  split: {test: 0.005}
retriever: {kind: remote, url: "http://127.0.0.1:8000/retrieve"}
roles:
  teacher: &served {url: "http://127.0.0.1:8001/v1", model: Qwen/Qwen2.5-72B-Instruct, max_tokens: 512}
  judge: *served
harness: {name: ramp.py:fill, turns: 6}
tasks: ramp.py:curriculum
reward: {name: ramp.py:reward, answer: judge}
budget: {context: 8192, reply: 1024, observation: 1024}
memory: {pack_nodes: 8192, pack_positions: 2048, pack_keys: 131072, pool_tokens: 262144, decode_keys: 1048576}
batch_size: 64
group_size: 8
refills: 3
loss: {clip_high: 0.28}
overlong: {limit: 2048, buffer: 512}
optim: {lr: 1e-6, activation_checkpointing: true}
checkpoints: {every: 25}

stages:
  ramp_sft:
    kind: sft
    steps: 900
    optim: {lr: 1e-5, warmup: 20, decay: linear}
    demonstrations: {teacher: team, rounds: 3}  # the model in training writes rounds 2 and 3
  ramp_rl:
    steps: 200
    optim: {minibatches: 4}
  qa_rl:
    steps: 200
    optim: {minibatches: 4}
    harness: {name: search, turns: 6}
    tasks: shuffled
    data:
      train: hf://datasets/RUC-NLPIR/FlashRAG_datasets/hotpotqa/train.jsonl
      split: {test: 0}
      test:
        hotpotqa: hf://datasets/RUC-NLPIR/FlashRAG_datasets/hotpotqa/dev.jsonl
        2wiki: hf://datasets/RUC-NLPIR/FlashRAG_datasets/2wikimultihopqa/dev.jsonl
        musique: hf://datasets/RUC-NLPIR/FlashRAG_datasets/musique/dev.jsonl
        bamboogle: hf://datasets/RUC-NLPIR/FlashRAG_datasets/bamboogle/test.jsonl
