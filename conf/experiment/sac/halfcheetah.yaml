# @package _global_
defaults:
  - override /algo: sac

env:
  id: HalfCheetah-v5
  num_envs: 1
algo:
  warmup_steps: 10_000
total_steps: 100_000
