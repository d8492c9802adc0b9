# Needs the serve extra and openai-agents. Lead and sub-agent are trained jointly.
out: runs/agents_sdk
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "toy:train?hops=1", test: "toy:test?hops=1", corpus: toy:corpus, sample: 32}
harness:
  name: outside.py:agent
  function: examples/agents_sdk.py:answer
  on_error: score  # the SDK raises when the model runs out of turns, and that is the policy's fault
roles: {central: policy, researcher: policy}
budget: {context: 1024, reply: 48}
memory: {episodes: 32}
batch_size: 4

stages:
  warm:
    kind: sft
    steps: 16
    optim: {lr: 2e-4, decay: linear}
    demonstrations: {teacher: examples/agents_sdk_teacher.py:teacher}
  rl: {kind: rl, steps: 3, capo: {mode: units, probe_rollouts: 1}}
