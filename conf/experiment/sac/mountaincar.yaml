# @package _global_
# Random actions never reach the flag, so this alone learns nothing. Compare sac/rnd and sac/curiosity.
defaults:
  - override /algo: sac

env:
  id: MountainCar-v0
  num_envs: 16
algo:
  lr: 1e-3
  tau: 0.05
  alpha: 0.01
  discrete_entropy: 0.5
  updates_per_step: 0.125
  batch_size: 128
net:
  hidden: [64, 64]
normalize:
  observations: true
  rewards: true
total_steps: 100_000
