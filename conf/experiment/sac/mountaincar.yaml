# @package _global_
# Chance does not reach the flag. Compare sac/rnd and sac/curiosity.
defaults:
  - override /algo: sac

env:
  id: MountainCar-v0
  num_envs: 32
algo:
  lr: 2e-3
  lr_schedule: linear
  alpha_lr: 1e-2
  gamma: 0.98
  tau: 0.1
  alpha: 0.05
  discrete_entropy: 0.4
  updates_per_step: 0.0625
  batch_size: 128
net:
  hidden: [64, 64]
normalize:
  observations: true
  rewards: true
total_steps: 150_000
