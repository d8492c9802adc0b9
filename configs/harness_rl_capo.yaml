# Harness-RL's second experiment: the central agent alone, with CAPO as the authors' code has it.
extends: harness_rl_central
out: runs/harness_rl_capo
capo: {mode: layers, probe_rollouts: 8}
loss: {kl: 0.001, estimator: k1}
optim: {lr: 2e-7}
