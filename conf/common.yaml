# ifsgen creates its own run directories, so Hydra creates none and does not configure logging.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
