# Harness-RL's third experiment: the specialists are the policy too, with CAPO.
extends: harness_rl_capo
out: runs/harness_rl_joint
roles: {researcher: policy, reporter: policy}
