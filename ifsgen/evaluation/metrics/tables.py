"""Estimates of how closely sampled rows resemble a table.

They are computed on decoded rows, because latents would hide the errors of the table's latent space. A row is an array
of numbers, in which a category is an index and a missing value is NaN.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ifsgen.data.tabular.schema import Column
from ifsgen.evaluation.metrics.quality import MAX_COPY_QUERIES
from ifsgen.neighbors import find_nearest_neighbors

# The most frequent categories of a column that are told apart. All others count as one category.
MAX_CATEGORY_COUNT = 32
# To measure dependence, each column is cut into this many bins, plus one for missing values.
BIN_COUNT = 6
REPORTED_PAIR_COUNT = 5
# A near copy is less than this fraction as far from one training row as from the next.
MAX_COPY_DISTANCE_RATIO = 0.3
# The coordinate of a missing value, outside the range of ranks, which is from 0 to 1.
MISSING_VALUE_COORDINATE = -0.5
FOLD_COUNT = 3
# The classifier cannot bin a column whose values are all missing in a fold, so it ignores columns with fewer values.
MIN_OBSERVED_VALUES = 11


@dataclass(frozen=True)
class PairError:
    """The error in the dependence between two columns.

    It is the fraction of rows that would have to change bins for the dependence to equal that in the held-out rows.

    Attributes:
        first: The name of one column.
        second: The name of the other.
        samples: The error of the samples.
        training: The error of equally many training rows, which is sampling noise.
    """

    first: str
    second: str
    samples: float
    training: float


@dataclass(frozen=True)
class TableScores:
    """The scores of a table's samples.

    Attributes:
        auc: The cross-validated AUC of boosted trees that separate samples from held-out rows. Chance is 0.5.
        space_alone: The same AUC for rows decoded from independent Gaussian latents, without the IFS.
        rows: The number of rows in each class.
        copies: The fraction of samples that are near copies of a training row.
        held_out_copies: The same fraction for held-out rows.
        pairs: The pairs of columns whose dependence error exceeds its sampling noise the most.
    """

    auc: float
    space_alone: float
    rows: int
    copies: float
    held_out_copies: float
    pairs: list[PairError]


def score_table(
    columns: list[Column], held_out: np.ndarray, train: np.ndarray, samples: np.ndarray, gaussian: np.ndarray
) -> TableScores:
    """Score `samples` against `held_out`. Each set of rows is in random order, of shape `(count, len(columns))`.

    Args:
        columns: The table's columns.
        held_out: Held-out rows.
        train: Training rows.
        samples: Rows decoded from samples of the IFS.
        gaussian: Rows decoded from standard Gaussian latents.
    """
    is_categorical = [column.is_category for column in columns]
    held_out, samples, gaussian, train = _renumber_categories(
        [held_out, samples, gaussian, train], train, is_categorical
    )
    encoder = _RankEncoder(train, is_categorical)
    row_count = min(len(held_out), len(samples), len(gaussian))
    unique_train = encoder.to_coordinates(train).unique(dim=0)

    return TableScores(
        auc=_compute_classifier_auc(held_out[:row_count], samples[:row_count], is_categorical),
        space_alone=_compute_classifier_auc(held_out[:row_count], gaussian[:row_count], is_categorical),
        rows=row_count,
        copies=_compute_copy_fraction(encoder.to_coordinates(samples[:MAX_COPY_QUERIES]), unique_train),
        held_out_copies=_compute_copy_fraction(encoder.to_coordinates(held_out[:MAX_COPY_QUERIES]), unique_train),
        pairs=_find_worst_pairs(columns, encoder, held_out, train, samples),
    )


class _RankEncoder:
    """Encodes numbers by their ranks among the training rows, which makes all columns comparable."""

    def __init__(self, train: np.ndarray, is_categorical: list[bool]) -> None:
        self.sorted_columns = [column[~np.isnan(column)] for column in np.sort(train, axis=0).T]
        self.is_categorical = is_categorical

    def to_coordinates(self, rows: np.ndarray) -> torch.Tensor:
        """Return points in which each number is its rank, and each category is a one-hot vector."""
        parts = []
        for index, values in enumerate(rows.T):
            if self.is_categorical[index]:
                categories = np.arange(self.sorted_columns[index].max(initial=0) + 1)
                parts.append(values[:, None] == categories)
            else:
                ranks = self._compute_ranks(values, index)
                parts.append(np.where(np.isnan(values), MISSING_VALUE_COORDINATE, ranks)[:, None])
        return torch.from_numpy(np.hstack(parts, dtype=np.float32))

    def to_bins(self, rows: np.ndarray) -> np.ndarray:
        """Return the bin of each value, of shape `(column_count, row_count)`. Missing values get `BIN_COUNT`."""
        column_bins = []
        for index, values in enumerate(rows.T):
            if self.is_categorical[index]:
                bins = values.clip(max=BIN_COUNT - 1)
            else:
                bins = np.floor(self._compute_ranks(values, index) * BIN_COUNT)
            column_bins.append(np.where(np.isnan(values), BIN_COUNT, bins))
        return np.array(column_bins)

    def _compute_ranks(self, values: np.ndarray, column_index: int) -> np.ndarray:
        """Return the midrank of each value among the column's training values, scaled to `[0, 1)`."""
        column = self.sorted_columns[column_index]
        return (column.searchsorted(values) + column.searchsorted(values, "right")) / (2 * len(column) + 1)


def _renumber_categories(row_sets: list[np.ndarray], train: np.ndarray, is_categorical: list[bool]) -> list[np.ndarray]:
    """Return copies of `row_sets` with categories numbered from 0, in order of decreasing frequency in `train`."""
    row_sets = [rows.copy() for rows in row_sets]
    for index in np.flatnonzero(is_categorical):
        categories, counts = np.unique(train[:, index], return_counts=True)
        most_frequent = categories[np.argsort(-counts, kind="stable")[:MAX_CATEGORY_COUNT]]
        ranks = {category: rank for rank, category in enumerate(most_frequent)}

        for rows in row_sets:
            values, value_indices = np.unique(rows[:, index], return_inverse=True)
            renumbered = [value if np.isnan(value) else ranks.get(value, MAX_CATEGORY_COUNT) for value in values]
            rows[:, index] = np.array(renumbered)[value_indices]
    return row_sets


def _compute_classifier_auc(real: np.ndarray, generated: np.ndarray, is_categorical: list[bool]) -> float:
    """Return the cross-validated AUC of boosted trees that separate two equally large sets of rows."""
    # scikit-learn is slow to import, and only tables need it.
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    rows = np.concatenate([real, generated])
    labels = np.repeat([0, 1], len(real))
    is_usable = np.isfinite(rows).sum(0) >= MIN_OBSERVED_VALUES
    if len(real) < FOLD_COUNT or not is_usable.any():
        return 0.5

    classifier = HistGradientBoostingClassifier(
        max_iter=40,
        learning_rate=0.2,
        max_leaf_nodes=16,
        min_samples_leaf=min(20, 1 + len(real) // 5),
        categorical_features=np.array(is_categorical)[is_usable],
    )
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    return float(cross_val_score(classifier, rows[:, is_usable], labels, cv=folds, scoring="roc_auc").mean())


def _compute_copy_fraction(points: torch.Tensor, unique_train: torch.Tensor) -> float:
    """Return the fraction of `points` that are near copies of a row of `unique_train`."""
    distances = find_nearest_neighbors(points, unique_train, 2).distances
    return float((distances[:, 0] < MAX_COPY_DISTANCE_RATIO * distances[:, -1]).double().mean())


def _find_worst_pairs(
    columns: list[Column], encoder: _RankEncoder, held_out: np.ndarray, train: np.ndarray, samples: np.ndarray
) -> list[PairError]:
    """Return the pairs of columns whose dependence error in `samples` exceeds that in `train` the most."""
    target = _compute_bin_covariance(encoder.to_bins(held_out))
    row_count = min(len(samples), len(train))

    def compute_pair_errors(rows: np.ndarray) -> np.ndarray:
        covariance = _compute_bin_covariance(encoder.to_bins(rows[:row_count]))
        return np.abs(covariance - target).sum((1, 3)) / 2

    sample_errors = compute_pair_errors(samples)
    training_errors = compute_pair_errors(train)

    first, second = np.triu_indices(len(columns), 1)
    worst = np.argsort((training_errors - sample_errors)[first, second], kind="stable")[:REPORTED_PAIR_COUNT]
    return [
        PairError(columns[i].name, columns[j].name, float(sample_errors[i, j]), float(training_errors[i, j]))
        for i, j in zip(first[worst], second[worst], strict=True)
    ]


def _compute_bin_covariance(bins: np.ndarray) -> np.ndarray:
    """Return `P(bin a of column i, bin b of column j)` minus the product of the marginals, indexed `[i, a, j, b]`."""
    column_count, row_count = bins.shape
    indicators = (bins[:, None] == np.arange(BIN_COUNT + 1)[:, None]).reshape(-1, row_count)
    return np.cov(indicators, bias=True).reshape(column_count, BIN_COUNT + 1, column_count, BIN_COUNT + 1)
