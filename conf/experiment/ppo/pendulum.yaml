# @package _global_
env:
  id: Pendulum-v1
algo:
  lr: 2e-3
  lr_schedule: linear
  gamma: 0.95
  gae_lambda: 0.9
  epochs: 10
  minibatch_size: 64
normalize:
  observations: true
total_steps: 100_000
