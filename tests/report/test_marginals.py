"""The panels of a table's columns, with and without real rows."""

import numpy as np
import pytest
from matplotlib.colors import to_hex

from ifsgen.data.tabular.schema import Column
from ifsgen.report import marginals
from ifsgen.report.plotting import BLUE, GRAY

COLUMNS = [Column("height", "number"), Column("city", "category", "object", levels=["Lima", "Oslo"])]
ROWS = np.c_[np.r_[np.arange(36.0), [np.nan] * 4], np.arange(40) % 2]


@pytest.mark.parametrize(
    ("real_rows", "expected_colors", "expected_label"),
    [
        (ROWS, {GRAY, BLUE}, "Missing: 10.0% of data, 10.0% of samples"),
        (None, {BLUE}, "Missing: 10.0% of samples"),
    ],
)
def test_real_rows_are_drawn_only_if_given(monkeypatch, real_rows, expected_colors, expected_label):
    monkeypatch.setattr(marginals, "render_figure", lambda figure: figure)
    histogram, bars = marginals.plot_marginals(COLUMNS, real_rows, ROWS, {}).axes

    assert len(histogram.patches) == len(expected_colors)
    assert histogram.get_xlabel() == expected_label
    assert {to_hex(bar.get_facecolor()) for bar in bars.patches} == expected_colors
