# @package _global_
defaults:
  - /experiment/ppo/mountaincar@_here_
  - /rewards: curiosity
  - _self_

rewards:
  curiosity:
    strength: 0.1
