# @package _global_
defaults:
  - /experiment/sac/mountaincar@_here_
  - /rewards: rnd
  - _self_

rewards:
  rnd:
    strength: 2
    strength_schedule: linear
    gamma: 0.98
    # At the default rate the reward would vanish before the critics had learned from it.
    lr: 5e-5
