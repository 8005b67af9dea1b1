# @package _global_
env:
  id: Acrobot-v1
  num_envs: 16
algo:
  lr_schedule: linear
  gae_lambda: 0.95
normalize:
  observations: true
total_steps: 500_000
