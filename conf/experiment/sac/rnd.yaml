# @package _global_
defaults:
  - /experiment/sac/mountaincar@_here_
  - /rewards: rnd
  - _self_

# RND's reward shrinks a thousandfold as the predictor learns, and a learned temperature follows it.
algo:
  lr: 5e-4
  gamma: 0.98
  alpha: 0.05
  alpha_lr: 1e-2
  discrete_entropy: 0.3
total_steps: 150_000
rewards:
  rnd:
    strength: 10
    strength_schedule: linear
    gamma: 0.98
    lr: 1e-3
