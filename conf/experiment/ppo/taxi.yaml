# @package _global_
# Taxi tells its legal actions in `info`, so they are masked without a setting.
# Older versions of Gymnasium have it as env.id=Taxi-v3.
env:
  id: Taxi-v4
  num_envs: 16
algo:
  lr: 2e-3
  lr_schedule: linear
  gae_lambda: 0.95
  gamma: 0.95
  rollout_steps: 64
  entropy_coef: 0.02
  entropy_coef_schedule: linear
total_steps: 500_000
