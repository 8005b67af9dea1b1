# @package _global_
defaults:
  - /experiment/sac/mountaincar@_here_
  - /rewards: curiosity
  - _self_

rewards:
  curiosity:
    strength: 2
    strength_schedule: linear
    gamma: 0.98
    lr: 1e-3
