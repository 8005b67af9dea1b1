# @package _global_
defaults:
  - override /algo: sac

env:
  id: CartPole-v1
algo:
  lr: 1e-3
  lr_schedule: linear
  tau: 0.02
  updates_per_step: 0.25
  discrete_entropy: 0.7
net:
  hidden: [64, 64]
normalize:
  observations: true
total_steps: 60_000
