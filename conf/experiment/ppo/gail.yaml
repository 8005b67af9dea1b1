# @package _global_
# GAIL alone: the task's reward is off. Give env.id and rewards.gail.demos.
defaults:
  - /rewards: gail
  - _self_

algo:
  lr: 2e-3
  lr_schedule: linear
  gae_lambda: 0.9
rewards:
  extrinsic:
    strength: 0
  gail:
    gamma: 0.98
    lr: 2e-3
normalize:
  observations: true
total_steps: 1_000_000
