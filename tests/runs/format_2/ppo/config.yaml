algo:
  name: ppo
  lr: 0.001
  lr_schedule: constant
  gamma: 0.99
  rollout_steps: 16
  gae_lambda: 0.98
  standardize_advantages: true
  optimizer: adam
  entropy_coef: 0.0
  entropy_coef_schedule: constant
  value_coef: 0.5
  max_grad_norm: 0.5
  critic_lr: null
  critic_lr_schedule: null
  critic_max_grad_norm: null
  initial_log_std: 0.0
  state_dependent_std: false
  epochs: 4
  minibatch_size: 256
  clip: 0.2
  clip_schedule: constant
  value_clip: null
env:
  id: CartPole-v1
  kwargs: {}
  wrappers: []
  num_envs: 2
  workers: 0
  backend: auto
  use_masks: true
  tuples: []
net:
  hidden:
  - 4
  activation: tanh
  cnn: auto
  cnn_features: 256
  image_layout: auto
  images_by_shape: false
  memory: 2
  sequence_length: 4
  burn_in: 2
  shared: null
  encoder: null
  actor: null
  critic: null
normalize:
  observations: true
  rewards: true
rewards:
  extrinsic:
    strength: 1.0
    gamma: null
cloning: null
self_play: null
total_steps: 64
max_seconds: null
seed: 0
run_dir: runs/ppo
init_from: null
device: cpu
precision: float32
compile: false
threads: null
eval:
  episodes: 2
  every: 1000
  deterministic: true
  max_steps: null
checkpoint:
  every: null
  seconds: 60.0
  keep: 1
log:
  every: 2000
  progress: false
wandb:
  mode: disabled
  project: purerl
  entity: null
  group: null
  tags: []
