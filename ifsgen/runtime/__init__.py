"""Infrastructure that every job uses, whatever its data and its model.

Read the modules in this order:

- `storage`: the run directory, with its file names, atomic writes, checksums and lock.
- `loop`: the training loop (`train_stage`), what it trains (`Stage`) and the state of a job (`Session`).
- `optimizer` and `schedule`: Adam and Muon, and the default learning-rate schedule.
- `callbacks`: how a job reports notes and metrics.
- `registry`: components, such as architectures and objectives, by name.
- `seeding`: independent random generators derived from one seed.
- `devices`, `memory` and `distributed`: device selection, memory limits and `torchrun` jobs.
- `migrations`: conversion of run directories that older versions wrote.

This file imports nothing, so that `storage` and `memory` can be imported without torch.
"""
