# Each default is written once, in purerl's typed settings. `purerl_defaults` and the
# options of `algo`, `rewards` and `self_play` are made from those at start.
defaults:
  - purerl_defaults
  - algo: ppo
  - _self_
  - experiment: null
  - override hydra/launcher: populations
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# purerl makes its own run folders.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_folder:${run_dir}}
    subdir: .
  job:
    name: purerl
    chdir: false
  help:
    app_name: purerl train
    template: |
      usage: purerl train [FILE.yaml] [-m] [KEY=VALUE ...]

      Train one run, or with -m one for each combination of comma-separated values.

      == Groups (group=option; write +rewards=rnd and +self_play=default) ==

      $APP_CONFIG_GROUPS
      == Settings ==

      $CONFIG
      For Hydra's own flags, see --hydra-help.
