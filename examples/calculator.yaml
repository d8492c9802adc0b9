out: runs/calculator
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: examples/calculator.py:questions, split: {test: 0.1}}
harness: {name: search, turns: 2, prompt: "Work it out, then write <answer>the number</answer>."}
roles:
  agent: {tools: [examples/calculator.py:multiply]}
reward: em
budget: {context: 1024, reply: 48}
batch_size: 4

stages:
  warm: {kind: sft, steps: 12, optim: {lr: 2e-4}, demonstrations: {teacher: examples/calculator.py:teacher}}
  rl: {kind: rl, steps: 3, capo: {mode: units}}
