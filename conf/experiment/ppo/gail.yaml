# @package _global_
# GAIL alone: the task's reward is off. Give env.id and rewards.gail.demos.
defaults:
  - /rewards: gail
  - _self_

algo:
  lr_schedule: linear
rewards:
  extrinsic:
    strength: 0
normalize:
  observations: true
total_steps: 300_000
