# @package _global_
defaults:
  - override /algo: sac

env:
  id: Pendulum-v1
  num_envs: 4
algo:
  lr: 1e-3
net:
  hidden: [64, 64]
total_steps: 20_000
