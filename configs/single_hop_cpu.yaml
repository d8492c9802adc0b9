# For questions that one passage answers, such as SQuAD's: set data.train, data.test and data.corpus.
# A reader is trained first, which is cheap where questions share passages (stages.read.tasks.min_size=4 keeps
# only those that share most). It then serves, frozen, as the researcher of a central agent.
out: runs/single_hop_cpu
model: &base HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "toy:train?hops=1", test: "toy:test?hops=1", corpus: toy:corpus}
# The reader sees one passage, so it pays to choose that one well.
retriever: {reranker: cross-encoder/ms-marco-MiniLM-L6-v2, rerank_depth: 4}
harness: {name: central, actions: [delegate, finish], researcher: read, k: 1, turns: 2, retries: 0}
budget: {context: 1024, reply: 80, observation: 320}
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 50}

stages:
  read:
    kind: sft
    harness: {name: rag, k: 1}
    retriever: {reranker: null}
    tasks: grouped
    steps: 64
    batch_size: 20
    optim: {lr: 2e-4, warmup: 5, decay: linear}
    demonstrations: {teacher: {guess: false}, tasks: 2560}  # two draws a step, since some are dropped
  warm:
    model: *base
    roles: &reader {researcher: {model: stage:read}}
    kind: sft
    steps: 28
    batch_size: 4
    optim: {lr: 2e-4, warmup: 2, decay: linear}
    demonstrations: {teacher: {queries: [question], guess: false}, tasks: 168}
  rl:
    roles: *reader
    kind: rl
    steps: 2
    batch_size: 6
    group_size: 4
    sampling: {temperature: 0.8}
    optim: {lr: 1e-5}
    capo: {mode: units, probe_rollouts: 1}
