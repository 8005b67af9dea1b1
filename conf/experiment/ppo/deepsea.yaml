# @package _global_
# Chance does not find this task's reward. Compare ppo/rnd and ppo/curiosity.
env:
  id: purerl.envs.deep_sea:DeepSea
  kwargs:
    size: 14
  num_envs: 64
algo:
  lr: 2e-3
  rollout_steps: 16
  gae_lambda: 0.95
  entropy_coef: 0.04
net:
  hidden: [64]
normalize:
  rewards: false
total_steps: 200_000
