# @package _global_
# Cloning alone: the task's reward is off. Give env.id and cloning.demos.
algo:
  lr: 3e-3
  lr_schedule: linear
rewards:
  extrinsic:
    strength: 0
normalize:
  observations: true
total_steps: 100_000
