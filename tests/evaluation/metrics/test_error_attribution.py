"""The error attribution names the stage that blurs the images."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from ifsgen.evaluation.metrics.error_attribution import attribute_error, compute_texture_features


@pytest.mark.parametrize(
    ("reconstruction_blur", "sample_blur", "expected_stage"), [(1, 1, "autoencoder"), (0, 1, "IFS"), (0, 0, None)]
)
def test_the_error_is_attributed_to_the_stage_that_blurs(reconstruction_blur, sample_blur, expected_stage):
    rng = np.random.default_rng(0)

    def sample_features(blur):
        images = gaussian_filter(rng.random((100, 12, 12, 3)), (0, blur, blur, 0))
        return compute_texture_features((255 * images).astype(np.uint8))

    attribution = attribute_error(
        sample_features(0), sample_features(reconstruction_blur), sample_features(sample_blur)
    )
    assert attribution.stage == expected_stage
