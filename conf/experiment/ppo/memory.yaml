# @package _global_
# CartPole without its velocities. It needs: pip install popgym
env:
  id: popgym:popgym-PositionOnlyCartPoleEasy-v0
  num_envs: 16
algo:
  lr: 2e-3
  lr_schedule: linear
  gae_lambda: 0.95
  rollout_steps: 64
net:
  hidden: [32]
  memory: 32
normalize:
  observations: true
total_steps: 200_000
