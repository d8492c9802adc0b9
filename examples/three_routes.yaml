# The model must reason in <think> before it acts, as Qwen3 does.
out: runs/three_routes
model: Qwen/Qwen3-0.6B
data: {train: "toy:train?hops=1", test: "toy:test?hops=1", corpus: toy:corpus, sample: 32}
harness: search
budget: {reply: 512}
steps: 10
capo:
  mode: units
  routes: [args, action, reasoning]
  labels: examples/three_routes.py:labels
  rule: examples/three_routes.py:selectivity
