algo:
  name: sac
  lr: 0.0003
  lr_schedule: constant
  gamma: 0.99
  rollout_steps: 1
  batch_size: 8
  replay_size: 48
  warmup_steps: 16
  updates_per_step: 0.25
  save_replay: true
  tau: 0.005
  num_critics: 2
  target_critics: null
  critic_layer_norm: false
  critic_loss: mse
  alpha: 1.0
  learn_alpha: true
  continuous_entropy: -1.0
  discrete_entropy: 0.2
  critic_lr: null
  critic_lr_schedule: null
  alpha_lr: null
  alpha_lr_schedule: null
  max_grad_norm: null
env:
  id: Pendulum-v1
  kwargs: {}
  wrappers: []
  num_envs: 2
  workers: 0
  backend: gymnasium
  use_masks: true
  tuples: []
net:
  hidden:
  - 4
  activation: relu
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
  rewards: false
rewards:
  extrinsic:
    strength: 1.0
    gamma: null
cloning: null
self_play: null
total_steps: 64
max_seconds: null
seed: 0
run_dir: runs/sac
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
