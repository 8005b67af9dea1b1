# @package _global_
# An asymmetric game: one side seeks a landmark that only it knows, and the other tries to keep it away.
# It needs: pip install mpe2
defaults:
  - /self_play: default
  - _self_

env:
  id: mpe2.simple_push_v3:parallel_env
  num_envs: 16
algo:
  gamma: 0.95
  rollout_steps: 64
normalize:
  observations: true
self_play:
  team_change: 10_000
  save_steps: 5_000
total_steps: 80_000
