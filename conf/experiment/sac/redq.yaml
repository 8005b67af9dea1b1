# @package _global_
# REDQ (Chen et al. 2021): many critics and many updates, for tasks whose steps are costly.
defaults:
  - override /algo: sac

env:
  id: Pendulum-v1
  num_envs: 1
algo:
  lr: 1e-3
  num_critics: 10
  target_critics: 2
  critic_layer_norm: true
  updates_per_step: 10
  warmup_steps: 500
net:
  hidden: [64, 64]
total_steps: 3_000
