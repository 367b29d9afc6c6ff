defaults:
  - train_schema
  - common
  - model: cascade # before the data, whose preset may choose another
  - data: digits
  - loss: debiased
  - _self_
  - experiment: null

hydra:
  callbacks:
    sweep:
      _target_: ifsgen.cli.sweeps.SweepSetup
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}
