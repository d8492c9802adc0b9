# A central agent sized for real passages on a CPU: SFT, then CAPO. To run it on your own questions, set
# data.train, data.test and data.corpus. The scripted teacher needs gold evidence in the training file.
out: runs/harness_rl_cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: toy:train, test: toy:test, corpus: toy:corpus}
harness: {name: central, actions: [delegate, finish], researcher: lookup, k: 1, turns: 4, retries: 0}
budget: {context: 1536, reply: 72, observation: 160}
memory: {pack_nodes: 1024, pool_tokens: 16384, episodes: 48}

stages:
  warm:
    kind: sft
    steps: 24
    batch_size: 4
    optim: {lr: 2e-4, warmup: 3, decay: linear}
    demonstrations:
      teacher: {name: scripted, queries: [question, title]}
      tasks: 288
  rl:
    kind: rl
    steps: 3
    batch_size: 6
    group_size: 4
    sampling: {temperature: 0.5}
    optim: {lr: 1e-5}
    capo: {mode: units, probe_rollouts: 1}
