# @package _global_
# Cloning alone: the task's reward is off. Give env.id and cloning.demos.
algo:
  lr: 1e-2
  lr_schedule: linear
rewards:
  extrinsic:
    strength: 0
normalize:
  observations: true
total_steps: 300_000
