"""The inputs of the network of a lifted system."""

import numpy as np
import pytest

from ifsgen.constructor import AffineSystem, contains, indicator, lift, lift_points, resolve
from ifsgen.errors import IfsgenError


def test_lifted_network_accepts_the_same_points_as_membership_search():
    lifted = lift("dragon", height=3)
    points = np.random.default_rng(0).uniform(-1, 2, (2000, 2))
    projected = AffineSystem(*resolve("dragon").arrays, nice_set=[lifted.nice_set[0][:, :2]])
    is_accepted = indicator(lifted, 5).levels(lift_points(lifted, points, 5)).numpy() >= 0

    assert is_accepted[:, 0].sum() > is_accepted[:, 4].sum() > 100
    for k in (1, 3, 5):
        np.testing.assert_array_equal(is_accepted[:, k - 1], contains(projected, points, k))


def test_lift_points_rejects_a_system_that_is_not_lifted():
    with pytest.raises(IfsgenError, match="not a lifted system"):
        lift_points("dragon", np.zeros((3, 2)), 2)
