# @package _global_
defaults:
  - /experiment/sac/deepsea@_here_
  - /rewards: curiosity
  - _self_

rewards:
  curiosity:
    strength: 0.1
    lr: 3e-3
