"""The initializer that searches for affine maps."""

import ifsgen
from tests.helpers.clock import install_fake_clock


def test_affine_search_meets_contraction_target_without_collapsing(monkeypatch):
    install_fake_clock(monkeypatch)
    points = ifsgen.constructor.resolve("fern").sample(4000, 0)
    model = ifsgen.fit(points, "affine", contraction={"target": 0.4}, train={"steps": 0, "seconds": 3})
    assert model.certificate.constant <= 0.4
    # Shrinking the fern's own maps to the target would lose far more variance.
    assert model.sample(4000, seed=0).var(0).sum() > 0.7 * points.var(0).sum()
