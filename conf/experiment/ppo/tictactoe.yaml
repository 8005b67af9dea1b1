# @package _global_
defaults:
  - /self_play: default
  - _self_

env:
  id: classic/tictactoe-v3
  num_envs: 64
algo:
  lr: 2e-3
  lr_schedule: linear
  rollout_steps: 16
  entropy_coef: 0.15
net:
  image_layout: flat
  hidden: [128, 128]
  activation: relu
self_play:
  window: 30
  latest_ratio: 0.3
  save_steps: 10_000
  swap_steps: 1_000
total_steps: 200_000
