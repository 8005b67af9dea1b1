# @package _global_
# Chance does not find this task's reward. Compare sac/rnd and sac/curiosity.
defaults:
  - override /algo: sac

env:
  id: purerl.envs.deep_sea:DeepSea
  kwargs:
    size: 16
  num_envs: 16
algo:
  lr: 1e-3
  tau: 0.2
  alpha: 1e-4
  learn_alpha: false
  updates_per_step: 0.125
  batch_size: 128
net:
  hidden: [64]
total_steps: 40_000
