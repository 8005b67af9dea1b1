# @package _global_
defaults:
  - /experiment/ppo/mountaincar@_here_
  - /rewards: rnd
  - _self_

rewards:
  rnd:
    strength: 0.1
