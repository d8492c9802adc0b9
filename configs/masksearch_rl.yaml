# MaskSearch's best arm, RL then RL: RAMP by DAPO from the base model, then DAPO on HotpotQA.
extends: masksearch.yaml
out: runs/masksearch_rl
stages: {ramp_sft: null}
