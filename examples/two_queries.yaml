out: runs/two_queries
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "toy:train?hops=2", test: "toy:test?hops=2", corpus: toy:corpus, sample: 50}
harness: examples/two_queries.py:harness
reward: {name: examples/two_queries.py:reward, word_cost: 0.02}
budget: {context: 1024, reply: 24}
steps: 10
batch_size: 4
optim: {lr: 2e-5}
