"""The Python interface. The `ifsgen` package exports its functions.

Read `fitting` (`fit` and `resume`) first, then `job`, which does their work and that of the training command, with the
help of `reuse` for `from_run=`. `model` defines the resulting `Model` and `load`. `report` and `check` evaluate a
model, and `registration` adds users' components. Whatever depends on the kind of data is in `ifsgen.modalities`.
"""
