"""The estimate of the affine map from an attractor to samples."""

import numpy as np
import pytest

from ifsgen.constructor import AffineSystem, resolve
from ifsgen.constructor.distances import Attractor
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.check import check
from ifsgen.evaluation.checks.alignment import find_frame

KOCH = resolve("koch")


def test_frame_does_not_depend_on_map_probabilities():
    linear = np.array([[3, 1], [-0.5, 2]])
    offset = np.array([7, -4])
    reweighted = AffineSystem(KOCH.linear, KOCH.offset, [6, 1, 2, 1])
    frame = find_frame(reweighted.sample(5000) @ linear.T + offset, Attractor(KOCH))

    assert frame.linear == pytest.approx(linear, abs=1e-4)
    assert frame.offset == pytest.approx(offset, abs=1e-4)


def test_collinear_samples_cannot_be_aligned():
    samples = KOCH.sample(500)[:, [0, 0]]
    with pytest.raises(IfsgenError, match="the samples lie in a hyperplane"):
        check(samples, KOCH, align=True)
