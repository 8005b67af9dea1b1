# @package _global_
env:
  id: Acrobot-v1
  num_envs: 16
algo:
  lr_schedule: linear
normalize:
  observations: true
  rewards: true
total_steps: 500_000
