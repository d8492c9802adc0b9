# s3 at the paper's size: 8 retrieved, 3 selected, 3 turns. See docs/s3.md.
# Of eight 80 GB GPUs it trains on seven. The eighth has a Search-R1 retriever, and the generator's endpoint.
out: runs/s3_833
model: Qwen/Qwen2.5-7B-Instruct
device: cuda
data:
  train:
    - hf://datasets/RUC-NLPIR/FlashRAG_datasets/nq/train.jsonl
    - hf://datasets/RUC-NLPIR/FlashRAG_datasets/hotpotqa/train.jsonl
  test:
    nq: hf://datasets/RUC-NLPIR/FlashRAG_datasets/nq/test.jsonl
    triviaqa: hf://datasets/RUC-NLPIR/FlashRAG_datasets/triviaqa/test.jsonl
    popqa: hf://datasets/RUC-NLPIR/FlashRAG_datasets/popqa/test.jsonl
    hotpotqa: hf://datasets/RUC-NLPIR/FlashRAG_datasets/hotpotqa/dev.jsonl
    2wiki: hf://datasets/RUC-NLPIR/FlashRAG_datasets/2wikimultihopqa/dev.jsonl
    musique: hf://datasets/RUC-NLPIR/FlashRAG_datasets/musique/dev.jsonl
retriever: {kind: remote, url: "http://127.0.0.1:8000/retrieve"}
roles:
  generator: &served {url: "http://127.0.0.1:8001/v1", model: Qwen/Qwen2.5-14B-Instruct}
  judge: *served
harness: {name: s3.py:searcher, k: 8, select: 3, turns: 3, rag_k: 3}
tasks: {name: s3.py:rag_misses, rag_k: 3, limit: 8000}  # the run needs 2,400 misses
reward: s3.py:gain
budget: {context: 8192, reply: 512, observation: 2400}  # the generator reads up to 12 passages
memory: {pack_nodes: 8192, pack_positions: 512, pack_keys: 131072, pool_tokens: 98304, decode_keys: 262144}
steps: 20
batch_size: 120
group_size: 1
sampling: {temperature: 0.6}
loss: {entropy: 0.001}
critic: {lr: 1e-5, gamma: 1, lam: 1, value_clip: 0.5, kl: 0.001}
optim: {lr: 1e-6, minibatches: 4, activation_checkpointing: true}
eval: {judge: true}
checkpoints: {every: 5}
