"""A correction of the leaves' outcome probabilities, fitted by iterative proportional fitting (IPF).

The tree does not split on an effect that is weak, or that concerns only a small group of rows. Without this correction,
such a group would get the distribution of the larger groups in its leaf, and samples conditioned on that group with
the `given=` option would be biased.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ifsgen.latent.table.marginals import MAX_SPIKE_COUNT, ColumnData

# The cost for each row grows with the number of outcomes. The 2 are NaN and the continuous part.
MAX_OUTCOME_COUNT = MAX_SPIKE_COUNT + 2
MAX_FITTING_ROWS = 50_000  # bounds the memory of the matrices of rows by outcomes
IPF_ITERATIONS = 4
PSEUDOCOUNT = 5.0  # a pseudocount in each entry of a contingency table, which shrinks its factor toward 1
MIN_CHI_SQUARED_TERM = 4  # A parent is selected if a count is two standard errors from the leaves' prediction.


@dataclass
class IpfCorrection:
    """The model `P(outcome | row) ∝ P(outcome | leaf) · Π factor[parent's outcome, outcome]`, over selected parents.

    An outcome that never occurred in a leaf keeps the probability 0 there.

    Attributes:
        leaf_probabilities: `P(outcome | leaf)`, of shape `(leaf_count, outcome_count)`.
        selected_parents: The parents that have factors, as indices into the column's list of parents.
        factors: The tables of those parents, stacked vertically. Each has a row for each of the parent's atoms and one
            for its continuous part, and has `outcome_count` columns.
    """

    leaf_probabilities: np.ndarray
    selected_parents: np.ndarray
    factors: np.ndarray

    @property
    def outcome_count(self) -> int:
        return self.leaf_probabilities.shape[1]

    def to_uniforms(
        self, outcomes: np.ndarray, fractions: np.ndarray, leaves: np.ndarray, parents: Sequence[ColumnData]
    ) -> np.ndarray:
        """Return the uniform that lies the given fraction of the way through each row's interval for its outcome.

        A row's outcomes divide [0, 1] into consecutive intervals, whose lengths are their corrected probabilities.
        """
        cumulative_weights = self._compute_cumulative_weights(leaves, parents)
        rows = np.arange(len(outcomes))
        low = cumulative_weights[outcomes, rows]
        high = cumulative_weights[outcomes + 1, rows]
        return ((1 - fractions) * low + fractions * high) / cumulative_weights[-1]

    def from_uniforms(
        self, uniforms: np.ndarray, leaves: np.ndarray, parents: Sequence[ColumnData]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the outcomes and the fractions that `to_uniforms` maps to `uniforms`."""
        cumulative_weights = self._compute_cumulative_weights(leaves, parents)
        scaled_uniforms = uniforms * cumulative_weights[-1]
        outcomes = (cumulative_weights[1:-1] <= scaled_uniforms).sum(0)
        rows = np.arange(len(uniforms))
        low = cumulative_weights[outcomes, rows]
        high = cumulative_weights[outcomes + 1, rows]
        return outcomes, (scaled_uniforms - low) / (high - low)

    def _compute_cumulative_weights(self, leaves: np.ndarray, parents: Sequence[ColumnData]) -> np.ndarray:
        """Return each row's unnormalized CDF of the outcomes, from 0, of shape `(outcome_count + 1, row_count)`."""
        weights = self.leaf_probabilities.take(leaves, axis=0)
        table_offset = 0
        for index in self.selected_parents:
            parent = parents[index]
            weights *= self.factors.take(table_offset + parent.outcomes, axis=0)
            table_offset += parent.marginal.atom_count + 1

        cumulative_weights = np.zeros((self.outcome_count + 1, len(leaves)))
        for outcome, outcome_weights in enumerate(weights.T):  # This loop is faster than `np.cumsum`.
            np.add(cumulative_weights[outcome], outcome_weights, out=cumulative_weights[outcome + 1])
        return cumulative_weights


class _ContingencyTable(NamedTuple):
    """The joint counts of one parent's outcomes (the table's rows) and the column's outcomes (its columns)."""

    parent_outcomes: np.ndarray  # of each training row
    summation_matrix: Any  # sparse; multiplying by it sums the training rows that have the same parent outcome
    observed_counts: np.ndarray
    factors: np.ndarray  # of the shape of `observed_counts`; IPF updates them in place


def fit_ipf_correction(column: ColumnData, leaves: np.ndarray, parents: Sequence[ColumnData]) -> IpfCorrection | None:
    """Fit factors with which the model reproduces the joint counts of `column` and each of its `parents`.

    Args:
        column: The training cells of the column.
        leaves: The leaf of each training row.
        parents: The parents' cells in those rows.

    Returns:
        None if the leaves alone explain all counts, or if the column has only one outcome or too many.
    """
    outcome_count = column.marginal.atom_count + int(column.marginal.has_continuous_part)
    if not 1 < outcome_count <= MAX_OUTCOME_COUNT:
        return None

    leaf_count = leaves.max() + 1
    outcome_counts_by_leaf: np.ndarray = np.bincount(
        leaves * outcome_count + column.outcomes, minlength=leaf_count * outcome_count
    )
    outcome_counts_by_leaf = outcome_counts_by_leaf.reshape(leaf_count, outcome_count)
    leaf_probabilities = outcome_counts_by_leaf / outcome_counts_by_leaf.sum(1, keepdims=True)

    one_hot_outcomes = np.eye(outcome_count)[column.outcomes[:MAX_FITTING_ROWS]]
    row_probabilities = leaf_probabilities[leaves[:MAX_FITTING_ROWS]]
    tables = {}
    for index, parent in enumerate(parents):
        table = _build_contingency_table(parent, one_hot_outcomes)
        expected_counts = table.summation_matrix @ row_probabilities
        chi_squared_terms = (table.observed_counts - expected_counts) ** 2 / (expected_counts + 1)
        if chi_squared_terms.max() > MIN_CHI_SQUARED_TERM:
            tables[index] = table
    if not tables:
        return None

    for _ in range(IPF_ITERATIONS):
        for parent_outcomes, summation_matrix, observed_counts, factors in tables.values():
            expected_counts = summation_matrix @ row_probabilities
            ratios = (observed_counts + PSEUDOCOUNT) / (expected_counts + PSEUDOCOUNT * factors)
            factors *= ratios
            row_probabilities *= ratios[parent_outcomes]
            row_probabilities /= row_probabilities.sum(1, keepdims=True)

    return IpfCorrection(
        leaf_probabilities=leaf_probabilities.astype(np.float32),
        selected_parents=np.array(list(tables), np.int64),
        factors=np.concatenate([table.factors for table in tables.values()]).astype(np.float32),
    )


def _build_contingency_table(parent: ColumnData, one_hot_outcomes: np.ndarray) -> _ContingencyTable:
    """Count the first training rows, one for each row of `one_hot_outcomes`. All factors start at 1."""
    from scipy.sparse import csr_array

    row_count = len(one_hot_outcomes)
    parent_outcomes = parent.outcomes[:row_count]
    summation_matrix = csr_array(
        (np.ones(row_count), (parent_outcomes, np.arange(row_count))), shape=(parent.marginal.atom_count + 1, row_count)
    )
    observed_counts = summation_matrix @ one_hot_outcomes
    return _ContingencyTable(parent_outcomes, summation_matrix, observed_counts, np.ones_like(observed_counts))
