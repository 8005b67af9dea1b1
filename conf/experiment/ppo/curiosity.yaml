# @package _global_
defaults:
  - /experiment/ppo/deepsea@_here_
  - /rewards: curiosity
  - _self_

rewards:
  curiosity:
    strength: 0.1
    lr: 5e-3
