# @package _global_
defaults:
  - override /algo: a2c

env:
  id: Acrobot-v1
  num_envs: 16
algo:
  lr: 1e-3
  lr_schedule: linear
normalize:
  observations: true
total_steps: 500_000
