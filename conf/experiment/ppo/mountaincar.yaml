# @package _global_
# Random actions never reach the flag, so this alone learns nothing. Compare ppo/rnd and ppo/curiosity.
env:
  id: MountainCar-v0
  num_envs: 16
algo:
  lr_schedule: linear
normalize:
  observations: true
total_steps: 500_000
