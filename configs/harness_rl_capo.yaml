# Harness-RL's second experiment: the central agent alone, with CAPO.
extends: harness_rl_central
out: runs/harness_rl_capo
capo: {mode: units, probe_rollouts: 8}  # mode: layers is what the authors' code does
