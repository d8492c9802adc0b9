# The quickstart, but with a researcher that is a model, so that it can be trained jointly. The warm start teaches
# both roles; in the rl stage the researcher is frozen, unless it is set to policy. To compare:
#   python sweep.py --config ablation --vary stages.rl.capo.mode=off,units,layers,random --out runs/ablation
#   python sweep.py --config ablation --vary stages.rl.roles.researcher=frozen,policy --out runs/joint
extends: quickstart.yaml
out: runs/ablation
data: {valid: "toy:valid?min_hops=2&hops=2", sample: 50}
harness: {researcher: agent, researcher_turns: 2}
budget: {reply: 64}

stages:
  warm:
    steps: 48
    roles: {researcher: policy}
    demonstrations: {teacher: {stop_early: 0.62}}
  rl:
    steps: 3
    batch_size: 6
    capo: {probe_rollouts: 1, probe_min_episodes: 2, probe_max_episodes: 4}
