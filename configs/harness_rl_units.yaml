# CAPO as we read the paper: each route moves its own MLP units. The rate is ours, and untried at this size.
# Only a third of the weights move, and at the authors' 2e-7 bf16 would round nearly all of that away.
extends: harness_rl_central
out: runs/harness_rl_units
capo: {mode: units, probe_rollouts: 8}
optim: {lr: 3e-6}
