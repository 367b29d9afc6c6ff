"""The files and plots that the construct and check commands write."""

import json

import numpy as np
import pytest
from PIL import Image, ImageColor

from ifsgen.constructor import AffineSystem, load_indicator, resolve
from ifsgen.evaluation.check import check
from ifsgen.report.fractals import construct, draw_check
from ifsgen.report.plotting import BLUE, ORANGE


def has_color(path, color):
    """Return whether some pixel of the image at `path` is close to `color`."""
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB"), int)
    return (np.abs(pixels - ImageColor.getrgb(color)).max(-1) < 25).any()


def create_cantor_dust(dim):
    offsets = np.vstack([np.zeros(dim), np.eye(dim)]) * 2 / 3
    return AffineSystem([np.eye(dim) / 3] * len(offsets), offsets)


@pytest.mark.parametrize("dim", [1, 2, 3, 4])
def test_construct_writes_description_network_and_plot(tmp_path, dim):
    description = construct(create_cantor_dust(dim), 2, tmp_path)

    assert json.loads((tmp_path / "construct.json").read_text(encoding="utf-8")) == description
    assert description["reason"] is None
    assert description["drawn_k"] == 2
    assert load_indicator(tmp_path / description["network"]).width == description["width"]
    assert has_color(tmp_path / description["picture"], BLUE)


@pytest.mark.parametrize("dim", [1, 2, 3, 4])
def test_check_plot_highlights_rejected_sample(tmp_path, dim):
    dust = create_cantor_dust(dim)
    samples = np.vstack([dust.sample(200), np.full(dim, 0.5)])
    result = check(samples, dust)
    draw_check(samples, dust, result, tmp_path / "check.png")

    assert np.flatnonzero(result.is_rejected).tolist() == [200]
    assert has_color(tmp_path / "check.png", ORANGE)


def test_construct_plots_a_system_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setattr("ifsgen.report.fractals.MAX_DRAWN_VERTICES", 2000)
    description = construct(resolve("fern"), 30, tmp_path)

    assert "singular" in description["reason"]
    assert 0 < description["drawn_k"] < 30
    assert sorted(path.name for path in tmp_path.iterdir()) == ["construct.json", "construct.png"]


def test_construct_lifts_overlapping_system_to_an_exact_network(tmp_path, monkeypatch):
    monkeypatch.setattr("ifsgen.report.fractals.MAX_DRAWN_VERTICES", 2000)
    description = construct(resolve("dragon"), 3, tmp_path, lift=True, recurrent=False)

    assert description["dimension"] == 3
    assert description["exact"] is True
    assert description["accepted_of_true_samples"] == 1
