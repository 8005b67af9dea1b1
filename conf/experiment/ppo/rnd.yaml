# @package _global_
defaults:
  - /experiment/ppo/deepsea@_here_
  - /rewards: rnd
  - _self_

rewards:
  rnd:
    strength: 0.1
    lr: 1e-3
