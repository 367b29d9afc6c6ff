"""The scores of a table detect samples that have lost a dependence or that copy the training rows."""

import numpy as np
import pytest

from ifsgen.data.tabular.schema import Column
from ifsgen.evaluation.metrics.tables import score_table

COLUMNS = [Column("a"), Column("b"), Column("c"), Column("d", "category")]


def sample_rows(rng, row_count):
    """Sample independent normal columns a, b and c, and a binary column d that mostly depends on b."""
    noise = rng.normal(size=(row_count, 4))
    return np.c_[noise[:, :3], noise[:, 1] + 0.1 * noise[:, 3] > 0]


def test_scores_detect_lost_dependence():
    rng = np.random.default_rng(0)
    held_out = sample_rows(rng, 400)
    train = sample_rows(rng, 1000)
    independent_samples = rng.permuted(sample_rows(rng, 1000), axis=0)
    scores = score_table(COLUMNS, held_out, train, independent_samples, sample_rows(rng, 1000))

    assert scores.auc > 0.68
    assert scores.space_alone == pytest.approx(0.5, abs=0.07)
    assert scores.copies == pytest.approx(scores.held_out_copies, abs=0.05)
    assert (scores.pairs[0].first, scores.pairs[0].second) == ("b", "d")
    assert scores.pairs[0].samples > 0.3


def test_scores_detect_copies_of_training_rows():
    rng = np.random.default_rng(0)
    held_out = sample_rows(rng, 400)
    train = sample_rows(rng, 1000)
    assert score_table(COLUMNS, held_out, train, train, train).copies == 1
