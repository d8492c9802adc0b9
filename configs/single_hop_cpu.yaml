# A central agent for questions that one passage answers, such as SQuAD's: set data.train, data.test and
# data.corpus. It first learns to read, which is cheap where several questions share a passage.
out: runs/single_hop_cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "toy:train?hops=1", test: "toy:test?hops=1", corpus: toy:corpus}
harness: {name: central, actions: [delegate, finish], researcher: lookup, k: 1, turns: 2, retries: 0}
budget: {context: 1024, reply: 80, observation: 320}
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 50}

stages:
  read:
    kind: sft
    harness: {name: rag, k: 1}
    data: {test: null}
    tasks: grouped
    steps: 50
    batch_size: 20
    optim: {lr: 2e-4, warmup: 5, decay: linear}
    demonstrations:
      teacher: {name: scripted, guess: false}
      tasks: 2000  # two draws a step, since some are dropped
  warm:
    kind: sft
    steps: 20
    batch_size: 3
    optim: {lr: 1e-4, warmup: 2, decay: linear}
    demonstrations:
      teacher: {name: scripted, queries: [question]}
      tasks: 120
  rl:
    kind: rl
    steps: 3
    batch_size: 6
    group_size: 4
    sampling: {temperature: 0.8}
    optim: {lr: 1e-5}
    capo: {mode: units, probe_rollouts: 1}
