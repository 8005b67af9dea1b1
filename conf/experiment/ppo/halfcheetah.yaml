# @package _global_
defaults:
  - /experiment/ppo/mujoco@_here_
  - _self_

env:
  id: HalfCheetah-v5
algo:
  gamma: 0.98
  initial_log_std: -1
