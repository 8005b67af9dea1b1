# @package _global_
# GAIL alone: the task's reward is off. Give env.id and rewards.gail.demos.
defaults:
  - /rewards: gail
  - _self_

algo:
  lr_schedule: linear
  gae_lambda: 0.9
  entropy_coef: 0.02
rewards:
  extrinsic:
    strength: 0
  gail:
    gamma: 0.985
    lr: 1e-3
    # On a few normalised features the default keeps the discriminator too smooth to tell much apart.
    gradient_penalty: 0.1
normalize:
  observations: true
total_steps: 800_000
