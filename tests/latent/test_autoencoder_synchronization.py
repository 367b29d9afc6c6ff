"""An autoencoder's training step reads no tensor values, because on a GPU each read would make the host wait."""

import numpy as np

from ifsgen.latent.autoencoder.network import Autoencoder
from ifsgen.latent.autoencoder.reconstruction import AutoencoderStage
from tests.helpers.stages import SynchronizationRecorder, run_training_step


def test_autoencoder_step_does_not_synchronize(digits):
    network = Autoencoder(digits.shape[1:], code_count=12, width=32)
    stage = AutoencoderStage(network, digits, np.arange(len(digits)), batch_size=64, learning_rate=0.01)
    with SynchronizationRecorder() as recorder:
        run_training_step(stage, "cpu")
    assert recorder.operations == []
