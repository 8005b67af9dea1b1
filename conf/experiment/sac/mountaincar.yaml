# @package _global_
# The base of sac/rnd and sac/curiosity. Alone it learns nothing, as chance does not reach the flag.
defaults:
  - override /algo: sac

env:
  id: MountainCar-v0
  num_envs: 32
algo:
  # An actor that learns more slowly than its critics stays open to what they find.
  lr: 3e-4
  critic_lr: 2e-3
  lr_schedule: linear
  tau: 0.1
  # Held below the cost of a step, or entropy would pay for never arriving.
  alpha: 0.012
  alpha_lr: 0
  updates_per_step: 0.0625
  batch_size: 128
net:
  hidden: [64, 64]
normalize:
  observations: true
  rewards: true
total_steps: 100_000
