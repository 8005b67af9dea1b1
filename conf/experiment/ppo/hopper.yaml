# @package _global_
defaults:
  - /experiment/ppo/mujoco@_here_
  - _self_

env:
  id: Hopper-v5
