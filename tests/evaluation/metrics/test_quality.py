"""Precision, recall and the detection of near copies."""

import pytest
import torch

from ifsgen.evaluation.metrics.quality import compute_quality


def test_scores_distinguish_good_copied_and_collapsed_samples():
    train, held_out, samples = torch.randn(3, 1000, 8)

    good = compute_quality(samples, train, held_out)
    assert not good.collapsed
    assert good.samples.recall > 0.8
    assert good.samples.copies < 0.05

    assert compute_quality(train, train, held_out).samples.copies == 1

    shrunk = compute_quality(0.01 * samples, train, held_out)
    assert shrunk.collapsed
    assert shrunk.samples.precision == 1


def test_near_copies_of_duplicated_training_rows_are_detected():
    unique_rows, held_out, samples = torch.randn(3, 100, 8)
    train = unique_rows.repeat(50, 1)

    copied = compute_quality(train[:2000] + 1e-3 * torch.randn(2000, 8), train, held_out.repeat(5, 1))
    assert copied.samples.copies == 1
    assert copied.data.copies < 0.1
    assert copied.data.recall > 0.7

    assert compute_quality(samples, train, held_out).samples.copies < 0.1


def test_discrete_data_is_scored_by_distance_to_its_atoms():
    train, held_out, samples = torch.randint(3, (3, 2000, 3)).float()

    near_atoms = compute_quality(samples + 0.01 * torch.randn(2000, 3) + 0.05, train, held_out)
    assert near_atoms.samples.precision == 1
    assert near_atoms.samples.recall == 1
    assert near_atoms.data.precision == 1
    assert not near_atoms.collapsed

    continuous = compute_quality(1 + 0.8 * torch.randn(2000, 3), train, held_out)
    assert continuous.samples.precision < 0.2

    two_atoms = compute_quality(torch.randint(2, (2000, 1)).float().expand(-1, 3), train, held_out)
    assert two_atoms.samples.precision == 1
    assert two_atoms.samples.recall < 0.1
    assert two_atoms.collapsed


def test_leaked_held_out_rows_are_distinguished_from_rows_on_a_curve():
    train, independent_rows = torch.randn(2, 500, 8)
    near_duplicates = train[:200] + 1e-3 * torch.randn(200, 8)
    held_out = torch.cat([near_duplicates, train[200:250], independent_rows[:250]])
    leaked = compute_quality(independent_rows, train, held_out)
    assert leaked.held_out_near == pytest.approx(0.4, abs=0.03)
    assert leaked.held_out_equal == 0.1

    train, held_out = (torch.rand(2, 500, 1) * torch.arange(1, 9)).sin()
    on_curve = compute_quality(held_out, train, held_out)
    assert on_curve.held_out_near < 0.04
    assert on_curve.held_out_equal < 0.02


def measure_leakage_among_clusters(std):
    """Return the fraction of held-out rows that count as near duplicates, for 20 clusters of 60 rows."""
    rows = torch.randn(20, 8).repeat(60, 1) + std * torch.randn(1200, 8)
    return compute_quality(rows[:200], rows[200:], rows[:200]).held_out_near


def test_many_near_duplicates_of_each_row_count_as_leakage():
    assert measure_leakage_among_clusters(std=1e-3) > 0.95


def test_ordinary_clusters_do_not_count_as_leakage():
    assert measure_leakage_among_clusters(std=0.1) < 0.05
