"""The distribution of one column given its parents, as an invertible map between its cells and uniforms.

A cell is encoded in four steps, and decoded by their inverses:

1. The trend predicts the column's continuous part from the parents.
2. The tree assigns the row to a leaf, by the parents and by that prediction.
3. The cell becomes a *position*: its outcome plus a fraction in [0, 1], as `leaf_cdfs` describes. The leaf's CDF maps
   the position to a uniform.
4. The iterative proportional fitting (IPF) correction, if any, resizes the interval of uniforms of each outcome.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ifsgen.data.limits import MIN_GROUP_SIZE, MIN_ROWS
from ifsgen.latent.table.ipf_correction import IpfCorrection, fit_ipf_correction
from ifsgen.latent.table.leaf_cdfs import LeafCdfs, fit_leaf_cdfs
from ifsgen.latent.table.marginals import ColumnData, Marginal
from ifsgen.latent.table.trees import Tree, fit_tree
from ifsgen.latent.table.trends import Trend, fit_trend

# Limits on the classes that the tree is trained to predict. The leaves' CDFs still distinguish all values.
MAX_ATOM_CLASSES = 256
MAX_RESIDUAL_BINS = 12

UNIFORM_EPSILON = 1e-9  # A uniform is kept this far inside its interval, so that it cannot select the next one.
MAX_FEATURE_MAGNITUDE = 1e30  # The tree's features must be finite in float32.

# Decoding has no random generator, so a rejected value is resampled from the lower digits of its own uniform `u`:
# `u · multiplier mod 1` is nearly independent of `u`. There is one prime for each attempt.
RESAMPLING_MULTIPLIERS = (7919.0, 104_729.0, 15_485_863.0)

# The entries of `Conditional.parent_inequalities`.
AT_LEAST_PARENT = 1
AT_MOST_PARENT = -1
NO_INEQUALITY = 0


@dataclass
class Conditional:
    """The distribution of a column given its parents.

    The methods take the parents' cells as a sequence `parents`, in the order of `parent_indices`.

    Attributes:
        marginal: The column's own distribution.
        parent_indices: The column indices of the parents.
        parent_inequalities: For each parent, an inequality that the continuous part satisfied in all training rows, as
            an end date is `AT_LEAST_PARENT` for a start date. Samples satisfy it too, unless it conflicts with another
            bound of the value.
        level_ranks: For each categorical parent in turn, a rank for each of its levels. The tree splits a category by a
            threshold on that rank.
        leaf_bounds: The lower and the upper bound of the continuous part in each leaf, of shape `(2, leaf_count)`. They
            enclose the marginal's clusters that the leaf's training rows were in.
        trend: The regression on the parents, or None if the column has no continuous part.
        tree: The partition of the rows into leaves.
        leaf_cdfs: The distribution in each leaf.
        correction: The IPF correction, or None if the leaves need none.
    """

    marginal: Marginal
    parent_indices: np.ndarray
    parent_inequalities: np.ndarray
    level_ranks: np.ndarray
    leaf_bounds: np.ndarray
    trend: Trend | None
    tree: Tree
    leaf_cdfs: LeafCdfs
    correction: IpfCorrection | None

    def to_uniforms(self, column: ColumnData, parents: Sequence[ColumnData], jitter: np.ndarray) -> np.ndarray:
        """Return `F(cell | parents)` for each cell of `column`.

        An atom or a rounded value covers an interval of uniforms, and `jitter` selects a point in it. A cell that is
        not supported gets its jitter as its uniform, so it decodes to a random value of the conditional distribution.
        """
        row_count = len(jitter)
        leaves, predictions = self._compute_leaves_and_predictions(parents, row_count)
        first_positions = _compute_positions(column, np.zeros(row_count), self.trend, predictions)
        last_positions = _compute_positions(column, np.ones(row_count), self.trend, predictions)
        low = self.leaf_cdfs.evaluate(leaves, first_positions)
        high = self.leaf_cdfs.evaluate(leaves, last_positions)
        uniforms = low + jitter * (high - low)

        if self.correction is not None:
            # An unsupported cell can have an outcome beyond the last. Its uniform is replaced below.
            outcomes = column.outcomes.clip(max=self.correction.outcome_count - 1)
            low, high = self._get_outcome_intervals(leaves, outcomes)
            fractions = (uniforms - low) / np.maximum(high - low, UNIFORM_EPSILON)
            uniforms = self.correction.to_uniforms(outcomes, fractions, leaves, parents)
        return np.where(column.is_supported, uniforms, jitter)

    def from_uniforms(self, uniforms: np.ndarray, parents: Sequence[ColumnData]) -> ColumnData:
        """Return the cells that `to_uniforms` maps to `uniforms`, made to satisfy the column's bounds and rounding."""
        marginal = self.marginal
        leaves, predictions = self._compute_leaves_and_predictions(parents, len(uniforms))

        if self.correction is not None:
            outcomes, fractions = self.correction.from_uniforms(_clip_to_open_interval(uniforms), leaves, parents)
            if not marginal.has_continuous_part:
                return ColumnData(marginal, marginal.atoms.take(outcomes), outcomes)
            low, high = self._get_outcome_intervals(leaves, outcomes)
            uniforms = low + _clip_to_open_interval(fractions) * (high - low)

        outcomes, values = self._invert_leaf_cdfs(uniforms, leaves, predictions)
        if not marginal.has_continuous_part:
            return ColumnData(marginal, values, outcomes)

        # Continuous values that are out of bounds are resampled a few times, and any that remain so are clipped.
        low, high = self._compute_value_bounds(leaves, parents)
        rows = np.arange(len(uniforms))
        for multiplier in RESAMPLING_MULTIPLIERS:
            is_out_of_bounds = (values[rows] < low[rows]) | (values[rows] > high[rows])
            rows = rows[is_out_of_bounds & (outcomes[rows] == marginal.continuous_outcome)]
            new_uniforms = uniforms[rows] * multiplier % 1
            outcomes[rows], values[rows] = self._invert_leaf_cdfs(new_uniforms, leaves[rows], predictions[rows])

        is_atom = outcomes < marginal.atom_count
        return marginal.assign_outcomes(np.where(is_atom, values, marginal.round_to_grid(values.clip(low, high))))

    def _compute_leaves_and_predictions(
        self, parents: Sequence[ColumnData], row_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        predictions = _predict_trend(self.trend, parents, row_count, self.marginal)
        return self.tree.find_leaves(_build_tree_features(parents, self.level_ranks, predictions)), predictions

    def _get_outcome_intervals(self, leaves: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the last uniform of each row's outcome in its leaf, without the IPF correction."""
        return self._outcome_boundaries[leaves, outcomes], self._outcome_boundaries[leaves, outcomes + 1]

    @cached_property
    def _outcome_boundaries(self) -> np.ndarray:
        """Each leaf's CDF at the integer positions, of shape `(leaf_count, atom_count + 2)`."""
        all_leaves = np.arange(self.tree.leaf_count)
        return self.leaf_cdfs.evaluate(all_leaves[:, None], np.arange(self.leaf_cdfs.axis_length + 1))

    def _invert_leaf_cdfs(
        self, uniforms: np.ndarray, leaves: np.ndarray, predictions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the outcome and the unrounded value at which the CDF of each row's leaf equals its uniform."""
        marginal = self.marginal
        positions = self.leaf_cdfs.invert(leaves, _clip_to_open_interval(uniforms))
        last_outcome = marginal.continuous_outcome if marginal.has_continuous_part else marginal.atom_count - 1
        outcomes = positions.astype(np.intp).clip(0, last_outcome)

        values = np.append(marginal.atoms, 0).take(outcomes)  # The 0 is a placeholder for the continuous outcome.
        if self.trend is not None:
            rows = np.flatnonzero(outcomes == marginal.continuous_outcome)
            residual_cdf_values = positions[rows] - marginal.atom_count
            values[rows] = self.trend.from_residual_cdf(residual_cdf_values, predictions[rows], marginal)
        return outcomes, values

    def _compute_value_bounds(self, leaves: np.ndarray, parents: Sequence[ColumnData]) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's lower and upper bound of the continuous part, from its leaf and from its parents."""
        low, high = self.leaf_bounds.take(leaves, axis=1)
        tolerance = self.marginal.grid_step / 2.001  # Just under half a step: rounding removes such a violation.
        for parent, inequality in zip(parents, self.parent_inequalities, strict=True):
            # `fmax` and `fmin` ignore a missing parent.
            if inequality == AT_LEAST_PARENT:
                low = np.fmax(low, parent.values - tolerance)
            elif inequality == AT_MOST_PARENT:
                high = np.fmin(high, parent.values + tolerance)
        return low, high


def fit_conditional(
    column: ColumnData, parents_by_index: Mapping[int, ColumnData], jitter: np.ndarray, min_leaf_size: int
) -> Conditional:
    """Fit the distribution of `column` given its parents, to the rows in which its cell is supported.

    Args:
        column: The column's training cells.
        parents_by_index: The parents' training cells, by column index.
        jitter: One value in [0, 1) for each row.
        min_leaf_size: The minimum number of rows in a leaf, if the column has a continuous part.
    """
    rows = np.flatnonzero(column.is_supported) if column.is_supported.any() else slice(None)
    column = column.select_rows(rows)
    parents = [parent.select_rows(rows) for parent in parents_by_index.values()]
    jitter = jitter[rows]
    marginal = column.marginal

    continuous_rows = column.find_continuous_rows()
    continuous_cells = column.select_rows(continuous_rows)
    continuous_row_parents = [parent.select_rows(continuous_rows) for parent in parents]
    clusters = marginal.gaps[:, 0].searchsorted(continuous_cells.values)  # the number of gaps below each value

    trend = None
    if marginal.has_continuous_part:
        trend = fit_trend(continuous_cells, continuous_row_parents, jitter[continuous_rows])
    predictions = _predict_trend(trend, parents, len(jitter), marginal)
    positions = _compute_positions(column, jitter, trend, predictions)

    classes = _compute_tree_classes(column, positions, clusters)
    ranks_by_parent = [_rank_levels(parent, classes) for parent in parents if parent.marginal.is_category]
    level_ranks = np.concatenate([np.empty(0), *ranks_by_parent])
    features = _build_tree_features(parents, level_ranks, predictions)
    # Estimating the CDF of a continuous part needs `min_leaf_size` rows in each leaf. That minimum is not applied if a
    # cluster is small, because the tree could then not give that cluster its own leaf.
    has_only_large_clusters = np.bincount(clusters, minlength=1).min() >= 2 * min_leaf_size
    uses_large_leaves = marginal.has_continuous_part and has_only_large_clusters
    tree = fit_tree(features, classes, min_leaf_size if uses_large_leaves else MIN_GROUP_SIZE)
    leaves = tree.find_leaves(features)

    inequalities = [_find_inequality(continuous_cells.values, parent) for parent in continuous_row_parents]
    return Conditional(
        marginal=marginal,
        parent_indices=np.array(list(parents_by_index), np.int64),
        parent_inequalities=np.array(inequalities, np.int64),
        level_ranks=level_ranks,
        leaf_bounds=_compute_leaf_bounds(marginal, leaves[continuous_rows], clusters, tree.leaf_count),
        trend=trend,
        tree=tree,
        leaf_cdfs=fit_leaf_cdfs(leaves, positions, marginal.atom_count),
        correction=fit_ipf_correction(column, leaves, parents),
    )


def _clip_to_open_interval(uniforms: np.ndarray) -> np.ndarray:
    return uniforms.clip(UNIFORM_EPSILON, 1 - UNIFORM_EPSILON)


def _predict_trend(
    trend: Trend | None, parents: Sequence[ColumnData], row_count: int, marginal: Marginal
) -> np.ndarray:
    return np.zeros(row_count) if trend is None else trend.predict(parents, row_count, marginal)


def _compute_positions(
    column: ColumnData, jitter: np.ndarray, trend: Trend | None, predictions: np.ndarray
) -> np.ndarray:
    """Return the position of each cell on the axis that `leaf_cdfs` describes."""
    positions = column.outcomes + jitter
    if trend is not None:
        marginal = column.marginal
        rows = column.find_continuous_rows()
        residual_cdf_values = trend.to_residual_cdf(column.values[rows], jitter[rows], predictions[rows], marginal)
        positions[rows] = marginal.atom_count + residual_cdf_values
    return positions


def _build_tree_features(parents: Sequence[ColumnData], level_ranks: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return the tree's input, of shape `(parent_count + 1, row_count)`.

    The feature of a parent is the rank of its level or its normal score. The last feature is the trend's prediction.
    """
    features = np.empty((len(parents) + 1, len(predictions)), np.float32)
    ranks_offset = 0
    for index, parent in enumerate(parents):
        if parent.marginal.is_category:
            features[index] = level_ranks[ranks_offset:].take(parent.outcomes)
            ranks_offset += parent.marginal.atom_count
        else:
            features[index] = parent.normal_scores
    features[-1] = predictions.clip(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
    return features


def _compute_tree_classes(column: ColumnData, positions: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Discretize the cells into the classes that the tree is trained to predict.

    Each atom is a class, up to `MAX_ATOM_CLASSES`; rarer atoms share those classes. The continuous part has a class for
    each pair of a cluster and a bin of the residual.

    Args:
        column: The training cells.
        positions: The position of each cell.
        clusters: The index of the cluster of each cell of the continuous part.
    """
    # The most common outcome has rank 0.
    frequency_ranks = np.argsort(-np.bincount(column.outcomes), kind="stable").argsort()
    classes = frequency_ranks[column.outcomes] % MAX_ATOM_CLASSES

    rows = column.find_continuous_rows()
    bin_count = int(np.clip(len(rows) ** 0.5 / 4, 2, MAX_RESIDUAL_BINS))
    residual_cdf_values = positions[rows] - column.marginal.atom_count
    residual_bins = (residual_cdf_values * bin_count).astype(int).clip(max=bin_count - 1)
    first_continuous_class = len(frequency_ranks)
    classes[rows] = first_continuous_class + bin_count * clusters + residual_bins
    return classes


def _rank_levels(parent: ColumnData, classes: np.ndarray) -> np.ndarray:
    """Rank the levels of a categorical `parent`, so that levels with similar distributions of `classes` are adjacent.

    The levels are sorted along the first principal axis of those distributions, as in correspondence analysis.
    """
    level_count = parent.marginal.atom_count
    class_count = classes.max() + 1
    counts: np.ndarray = np.bincount(parent.outcomes * class_count + classes, minlength=level_count * class_count)
    counts = counts.reshape(level_count, class_count)

    level_sizes = counts.sum(1, keepdims=True)
    class_frequencies = counts.sum(0) / counts.sum()
    # The 0.01 keeps a rare class from dominating the axis.
    deviations = (counts / level_sizes.clip(min=1) - class_frequencies) / np.sqrt(class_frequencies + 0.01)
    _, axes = np.linalg.eigh((deviations * level_sizes).T @ deviations)
    coordinates = (deviations @ axes[:, -1]).round(9)

    # Levels with equal coordinates are sorted by their most common class.
    return np.lexsort([counts.argmax(1), coordinates]).argsort()


def _compute_leaf_bounds(marginal: Marginal, leaves: np.ndarray, clusters: np.ndarray, leaf_count: int) -> np.ndarray:
    """Return `Conditional.leaf_bounds`, given the leaf and the cluster of each training cell of the continuous part."""
    if not marginal.has_continuous_part:
        return np.empty((2, 0))
    lowest_clusters = np.full(leaf_count, len(marginal.gaps))
    np.minimum.at(lowest_clusters, leaves, clusters)
    highest_clusters = np.zeros(leaf_count, np.intp)
    np.maximum.at(highest_clusters, leaves, clusters)

    cluster_starts = np.r_[marginal.knots[0], marginal.gaps[:, 1]]
    cluster_ends = np.r_[marginal.gaps[:, 0], marginal.knots[-1]]
    # A cluster can end midway between two grid values. The inset makes a value at that edge round into the cluster.
    inset = marginal.grid_step / 1000
    return np.array([cluster_starts[lowest_clusters] + inset, cluster_ends[highest_clusters] - inset])


def _find_inequality(values: np.ndarray, parent: ColumnData) -> int:
    """Return the inequality that holds between `values` and the `parent` in all rows, if there are enough rows."""
    differences = values - parent.values
    differences = differences[~np.isnan(differences)]
    if parent.marginal.is_category or len(differences) < MIN_ROWS:
        return NO_INEQUALITY
    is_never_below = differences.min() >= 0
    is_never_above = differences.max() <= 0
    if is_never_below == is_never_above:  # Neither holds, or the columns are equal, which the trend reproduces.
        return NO_INEQUALITY
    return AT_LEAST_PARENT if is_never_below else AT_MOST_PARENT
