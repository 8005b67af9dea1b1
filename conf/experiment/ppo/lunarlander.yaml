# @package _global_
env:
  id: LunarLander-v3
  num_envs: 16
algo:
  lr_schedule: linear
  gamma: 0.999
  rollout_steps: 256
  entropy_coef: 0.01
normalize:
  observations: true
total_steps: 1_000_000
