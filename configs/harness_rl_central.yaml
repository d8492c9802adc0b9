# Harness-RL at the paper's size, first experiment: GRPO on the central agent alone. See docs/harness-rl.md.
# It needs GPUs, and a Search-R1 retriever at retriever.url (docs/retrieval.md).
out: runs/harness_rl_central
model: Qwen/Qwen2.5-3B-Instruct
device: cuda
data:
  train: hf://datasets/inclusionAI/ASearcher-train-data@2e1b758bd53a36c28cbe1d49776af35f95a9a4b0/ASearcher-LRM-35k.jsonl
  test:
    2wiki: hf://datasets/inclusionAI/ASearcher-test-data@46678e7f483a84d7437d575629e3464b33e30505/2WikiMultihopQA_rand1000/test.jsonl
    hotpotqa: hf://datasets/inclusionAI/ASearcher-test-data@46678e7f483a84d7437d575629e3464b33e30505/HotpotQA_rand1000/test.jsonl
    bamboogle: hf://datasets/inclusionAI/ASearcher-test-data@46678e7f483a84d7437d575629e3464b33e30505/Bamboogle/test.jsonl
    frames: hf://datasets/inclusionAI/ASearcher-test-data@46678e7f483a84d7437d575629e3464b33e30505/frames/test.json
    musique: hf://datasets/inclusionAI/ASearcher-test-data@46678e7f483a84d7437d575629e3464b33e30505/Musique_rand1000/test.jsonl
    nq: hf://datasets/inclusionAI/ASearcher-test-data@46678e7f483a84d7437d575629e3464b33e30505/NQ_rand1000/test.jsonl
    triviaqa: hf://datasets/inclusionAI/ASearcher-test-data@46678e7f483a84d7437d575629e3464b33e30505/TriviaQA_rand1000/test.jsonl
  sample: 90
retriever: {kind: remote, url: "http://127.0.0.1:8000/retrieve"}
harness: {name: central, turns: 12, researcher_turns: 8, k: 5, plain_answer: true}
roles: {researcher: {temperature: 0.8}, reporter: {temperature: 0.8}}  # frozen
budget: {context: 16384, reply: 1024, observation: 2048}
memory: {pack_nodes: 16384, pack_positions: 2048, pack_keys: 262144, pool_tokens: 262144, decode_keys: 1048576}
steps: 100
batch_size: 4
group_size: 4
sampling: {temperature: 0.8}
process_weight: 0
optim: {lr: 1e-6, average: episode, activation_checkpointing: true}
checkpoints: {every: 10}
