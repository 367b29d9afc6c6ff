"""The box-counting dimension of sets whose dimension is known."""

import numpy as np
import pytest

from ifsgen.constructor import box_dimension


def test_box_dimension_of_segment_and_square():
    square = np.random.default_rng(0).random((20_000, 2))
    segment = square * [1, 0]

    assert box_dimension(segment) == pytest.approx(1, abs=0.01)
    assert box_dimension(square) == pytest.approx(2, abs=0.01)
