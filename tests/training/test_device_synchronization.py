"""A training step reads no tensor values, because on a GPU each read would make the host wait."""

import pytest
import torch

from tests.helpers.models import MODEL_NAMES
from tests.helpers.stages import SynchronizationRecorder, make_collage_stage, run_training_step


def test_recorder_lists_only_the_operations_that_read_values():
    with SynchronizationRecorder() as recorder:
        float(torch.ones(()))
        torch.ones(3).nonzero()
        torch.ones(3).sum()
    assert recorder.operations == [torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default]


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("dim", [2, 8])
def test_training_step_does_not_synchronize(name, dim):
    stage = make_collage_stage(name, dim, "cpu")
    with SynchronizationRecorder(host_tensor=stage.objective.epsilon) as recorder:
        run_training_step(stage, "cpu")
    assert recorder.operations == []
