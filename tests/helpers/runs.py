"""Helpers for tests that interrupt a run and resume it."""

import pytest
import torch

import ifsgen

# A short job that writes a checkpoint after every step.
CHECKPOINTED_SETTINGS = {"autoencoder": {"steps": 12}, "train": {"steps": 12, "checkpoint_seconds": 0}}


class CrashAtStep(ifsgen.Callback):
    """Raises `ZeroDivisionError` after `step` of `stage` is taken, and before its checkpoint is written."""

    def __init__(self, stage, step):
        self.stage = stage
        self.step = step

    def on_metrics(self, row):
        if row["stage"] == self.stage and row["step"] == self.step:
            raise ZeroDivisionError


def fit_until_crash(data, run_directory, stage, step, *model, **settings):
    """Leave an unfinished run in `run_directory`. `model` and `settings` are passed to `ifsgen.fit`."""
    with pytest.raises(ZeroDivisionError):
        ifsgen.fit(data, *model, out=run_directory, callbacks=[CrashAtStep(stage, step)], **settings)


def have_equal_weights(first_model, second_model):
    """Return whether the systems and the spaces of two models are equal bit for bit."""
    first_tensors = first_model.system.state_dict() | first_model.data.space.to_tensors()
    second_tensors = second_model.system.state_dict() | second_model.data.space.to_tensors()
    return all(torch.equal(tensor, second_tensors[key]) for key, tensor in first_tensors.items())
