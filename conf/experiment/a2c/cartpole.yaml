# @package _global_
defaults:
  - override /algo: a2c

env:
  id: CartPole-v1
algo:
  lr: 1e-3
  lr_schedule: linear
  rollout_steps: 16
total_steps: 500_000
