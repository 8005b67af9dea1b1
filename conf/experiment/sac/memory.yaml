# @package _global_
# CartPole without its velocities. It needs: pip install popgym
defaults:
  - override /algo: sac

env:
  id: popgym:popgym-PositionOnlyCartPoleEasy-v0
algo:
  lr: 2e-3
  lr_schedule: linear
  tau: 0.02
  gamma: 0.97
  alpha: 0.1
  discrete_entropy: 0.7
  updates_per_step: 0.125
net:
  hidden: [32]
  memory: 32
  sequence_length: 8
  burn_in: 4
normalize:
  observations: true
  rewards: true
total_steps: 60_000
