# @package _global_
# The settings of Schulman et al. 2017, for any MuJoCo task: give env.id.
env:
  id: Hopper-v5
  num_envs: 4
algo:
  lr: 3e-4
  lr_schedule: linear
  gae_lambda: 0.95
  rollout_steps: 512
  epochs: 10
  minibatch_size: 64
normalize:
  observations: true
total_steps: 1_000_000
