"""`TableSpace`, which chains the conditional distributions of the columns. The package docstring defines the terms."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from ifsgen.data.formatting import format_list
from ifsgen.data.limits import MAX_COLUMNS, MIN_GROUP_SIZE
from ifsgen.data.splitting import drop_duplicate_rows, find_duplicate_groups, hash_rows, select_unique_rows
from ifsgen.errors import IfsgenError
from ifsgen.latent.space import Space, is_image_shape
from ifsgen.latent.table.conditionals import Conditional, fit_conditional
from ifsgen.latent.table.marginals import ColumnData, fit_marginal
from ifsgen.latent.table.serialization import flatten_model, unflatten_model
from ifsgen.runtime.distributed import broadcast_object, get_rank
from ifsgen.runtime.loop import Session
from ifsgen.runtime.registry import Range
from ifsgen.runtime.seeding import derive_seed

MIN_UNIFORM = 1e-6  # Uniforms are kept this far from 0 and 1, which bounds the codes by ±4.75.
MIN_UNSUPPORTED_FRACTION_TO_REPORT = 0.01  # of a column's cells
MAX_ASSOCIATION_ROWS = 5000  # enough to rank the candidate parents of a column
ASSOCIATION_OUTCOME_COUNT = 4  # That ranking uses this many of each column's most common outcomes.
MISSING_VALUE_SENTINEL = -1e30  # replaces NaN where rows are compared, because NaN is not equal to itself


class TableSpace(Space):
    """Rows of a table as the codes `Φ⁻¹(F(cell | parents))`.

    A row can occur several times for two reasons. A *duplicate* is a copy of one record. Its copies get equal latents,
    so that the confidence bounds on the model's error (docs/bounds.md) count the record once. A *tie* is a row that a
    discrete distribution produces repeatedly by chance. Its occurrences get independent jitter, so that their codes are
    spread over all the codes that decode to that row.

    Args:
        shape: The shape of a row, `(column_count,)`.
        device: Unused, because this space computes in NumPy.
        parents: The maximum number of parents of a column. With 0, all dependence is left to the IFS.
        leaf: The minimum number of rows in a leaf of the tree of a column that has a continuous part. Other columns,
            and those with a cluster of fewer than `2 * leaf` rows (see `Marginal.gaps`), use `MIN_GROUP_SIZE`.
        copies: Whether duplicates are kept in the training rows. Samples can then reproduce the duplicated rows.

    Attributes:
        column_order: The column indices in the order of encoding and decoding. Columns with only atoms come first, from
            the fewest atoms to the most.
        conditionals: The model of each column, by column index.
        all_repeats_are_ties: Whether the training rows have ties and no duplicates, so that any row may be a tie.
        tie_hashes: The hashes of the ties, if the training rows also have duplicates.
    """

    is_table = True
    column_order: np.ndarray
    conditionals: list[Conditional]
    all_repeats_are_ties: bool
    tie_hashes: np.ndarray

    def __init__(
        self,
        shape: Sequence[int],
        device: torch.device,
        *,
        parents: Annotated[int, Range(0, MAX_COLUMNS)],
        leaf: Annotated[int, Range(MIN_GROUP_SIZE, 10**9)],
        copies: bool = False,
    ) -> None:
        super().__init__(shape, device)
        if is_image_shape(shape):
            raise IfsgenError("space=table takes a table and this data is images; remove it.")
        if self.shape[0] > MAX_COLUMNS:
            raise IfsgenError(
                f"a table with categories, dates or missing values may have {MAX_COLUMNS} columns, not "
                f"{self.shape[0]}; choose some with data.columns, or give only complete columns of numbers, and no "
                "space=table."
            )
        self.max_parent_count = parents
        self.min_leaf_size = leaf
        self.keeps_duplicates = copies

    # Fitting

    def select_training_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self.keeps_duplicates:
            return rows
        remedy = "draw more of it with given=, or count every copy with 'space={name:table,copies:true}'"
        return drop_duplicate_rows(values, rows, remedy)

    def learn(self, values: np.ndarray, rows: np.ndarray, session: Session) -> None:
        """Fit the models of the columns on rank 0, and send them to the other ranks."""
        state = {}
        if get_rank() == 0:
            self._fit_table(values[rows], session)
            state = self.state()
        self.restore(broadcast_object(state))

    def _fit_table(self, table: np.ndarray, session: Session) -> None:
        """Set all fitted attributes from the training rows, of shape `(row_count, column_count)`."""
        hashes = hash_rows(table)
        # Each row's group index, which is negative for a tie, or None if there are no duplicates.
        duplicate_groups = find_duplicate_groups(table)
        if duplicate_groups is None:
            self.all_repeats_are_ties = len(np.unique(hashes)) < len(table)
            self.tie_hashes = np.empty(0, np.uint64)
            deduplicated_table = table
        else:
            self.all_repeats_are_ties = False
            self.tie_hashes = np.unique(hashes[duplicate_groups < 0])
            deduplicated_table = table[select_unique_rows(duplicate_groups)]

        # The marginals ignore duplicates, so that copying a record cannot make its values count as common.
        schema = self.get_schema()
        columns = [
            fit_marginal(deduplicated_table[:, index], description.kind).assign_outcomes(table[:, index])
            for index, description in enumerate(schema.columns)
        ]
        _report_unsupported_values(schema.names, columns, session)
        self._fit_conditionals(columns, np.random.default_rng(derive_seed(session.seed, "table")))

    def _fit_conditionals(self, columns: Sequence[ColumnData], rng: np.random.Generator) -> None:
        """Order the `columns`, and fit each one's model given the earlier columns that it is most associated with."""
        row_count = len(columns[0].values)
        support_sizes = [
            np.inf if column.marginal.has_continuous_part else column.marginal.atom_count for column in columns
        ]
        self.column_order = np.argsort(support_sizes, kind="stable")
        associations = _compute_associations(columns)

        conditionals = {}
        candidates: dict[int, ColumnData] = {}  # the earlier columns that are not constant, by column index
        for index in self.column_order.tolist():
            column = columns[index]
            parents = _select_parents(candidates, associations[index], self.max_parent_count)
            conditional = fit_conditional(column, parents, rng.random(row_count), self.min_leaf_size)
            conditionals[index] = conditional

            # Unsupported cells are imputed, because later columns never get such parent values in sampling.
            if not column.is_supported.all():
                sampled = conditional.from_uniforms(rng.random(row_count), list(parents.values()))
                column = column.marginal.assign_outcomes(np.where(column.is_supported, column.values, sampled.values))
            if not column.marginal.is_constant:
                candidates[index] = column
        self.conditionals = [conditionals[index] for index in range(len(columns))]

    # Encoding and decoding

    def to_codes(self, values: np.ndarray) -> np.ndarray:
        codes = np.zeros(values.shape)
        jitter_states = self._compute_jitter_seeds(values)
        decoded_columns: dict[int, ColumnData] = {}
        for index in self.column_order:
            conditional = self.conditionals[index]
            parents = [decoded_columns[parent_index] for parent_index in conditional.parent_indices]
            jitter_states, jitter = _advance_splitmix64(jitter_states)

            column = conditional.marginal.assign_outcomes(values[:, index])
            uniforms = conditional.to_uniforms(column, parents, jitter).clip(MIN_UNIFORM, 1 - MIN_UNIFORM)
            if not conditional.marginal.is_constant:  # A constant column keeps the code 0, which whitening drops.
                codes[:, index] = ndtri(uniforms)
            # Later columns must read the parent values that decoding will give them. Those differ from `values` where
            # a cell is unsupported or out of bounds.
            decoded_columns[index] = conditional.from_uniforms(uniforms, parents)
        return codes

    def _compute_jitter_seeds(self, values: np.ndarray) -> np.ndarray:
        """Return a uint64 seed for each row's jitter: the row's hash, or an independent random number for a tie."""
        hashes = hash_rows(values) if len(values) else np.zeros(0, np.uint64)
        random_seeds = np.random.default_rng(int(hashes.sum())).integers(2**64, size=len(hashes), dtype=np.uint64)
        is_tie = self.all_repeats_are_ties | np.isin(hashes, self.tie_hashes)
        return np.where(is_tie, random_seeds, hashes)

    def from_codes(self, codes: Tensor) -> np.ndarray:
        return self.columns_from_codes(codes, range(codes.shape[1]))

    def columns_from_codes(self, codes: Tensor, columns: Sequence[int]) -> np.ndarray:
        """Decode the columns in `column_order`, and stop after the last of the requested `columns`."""
        codes_by_column = codes.numpy().T
        pending_columns = set(columns)
        decoded_columns: dict[int, ColumnData] = {}
        for index in self.column_order:
            if not pending_columns:
                break
            conditional = self.conditionals[index]
            parents = [decoded_columns[parent_index] for parent_index in conditional.parent_indices]
            uniforms = ndtr(np.nan_to_num(codes_by_column[index]))
            decoded_columns[index] = conditional.from_uniforms(uniforms, parents)
            pending_columns.discard(index)
        return np.array([decoded_columns[index].values for index in columns]).T

    def can_represent(self, values: np.ndarray) -> bool:
        """Return True: any row is encoded, and a value that samples cannot have is replaced by one that they can."""
        return True

    def to_comparable(self, latents: np.ndarray) -> np.ndarray:
        """Return a form of `latents` in which two encodings of one row are equal, to compare two sets of rows.

        That is the decoded rows if every row has random jitter, and otherwise the `latents` themselves.
        """
        if self.all_repeats_are_ties:
            return np.nan_to_num(self.decode(latents), nan=MISSING_VALUE_SENTINEL)
        return latents

    @property
    def description(self) -> str:
        return f"the {self.dim} whitened codes of the table"

    # Storage

    def state(self) -> dict[str, Tensor]:
        """Return the fitted attributes. Their keys are part of the run format, so they differ from their names."""
        arrays = {
            "order": self.column_order,
            "tied": self.tie_hashes.view(np.int64),
            "coarse": np.array(self.all_repeats_are_ties),
        }
        for index, conditional in enumerate(self.conditionals):
            arrays |= flatten_model(conditional, prefix=str(index))
        return {key: torch.tensor(array) for key, array in arrays.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        arrays = {key: tensor.numpy() for key, tensor in state.items()}
        self.column_order = arrays["order"]
        self.tie_hashes = arrays["tied"].view(np.uint64)
        self.all_repeats_are_ties = bool(arrays["coarse"])
        self.conditionals = [unflatten_model(Conditional, arrays, prefix=str(index)) for index in range(self.shape[0])]


def _report_unsupported_values(names: Sequence[str], columns: Sequence[ColumnData], session: Session) -> None:
    """Emit a note that lists the columns with at least `MIN_UNSUPPORTED_FRACTION_TO_REPORT` of unsupported cells."""
    affected_columns = []
    for name, column in zip(names, columns, strict=True):
        fraction = 1 - column.is_supported.mean()
        if fraction >= MIN_UNSUPPORTED_FRACTION_TO_REPORT:
            affected_columns.append(f"{name} ({fraction:.0%} of its rows)")
    if affected_columns:
        session.emit_note(f"Values that only a few rows hold are never sampled: {format_list(affected_columns)}.")


def _compute_associations(columns: Sequence[ColumnData]) -> np.ndarray:
    """Measure the dependence between each pair of columns, as a matrix of shape `(column_count, column_count)`.

    A column has several features: the indicators of its most common outcomes and, unless it is a category, its normal
    score and the absolute value of that score. The association of two columns is the largest absolute correlation
    between a feature of one and a feature of the other.
    """
    features: list[np.ndarray] = []
    first_feature_indices = []
    for column in columns:
        sample = column.select_rows(slice(MAX_ASSOCIATION_ROWS))
        first_feature_indices.append(len(features))
        common_outcomes = np.argsort(-np.bincount(sample.outcomes))[:ASSOCIATION_OUTCOME_COUNT]
        features += [sample.outcomes == outcome for outcome in common_outcomes]
        if not sample.marginal.is_category:
            features += [sample.normal_scores, np.abs(sample.normal_scores)]

    standardized = np.array(features, float)
    standardized -= standardized.mean(1, keepdims=True)
    standardized /= np.linalg.norm(standardized, axis=1, keepdims=True) + 1e-9
    correlations = np.abs(standardized @ standardized.T)
    maxima_by_row_block = np.maximum.reduceat(correlations, first_feature_indices, axis=0)
    return np.maximum.reduceat(maxima_by_row_block, first_feature_indices, axis=1)


def _select_parents(
    candidates: dict[int, ColumnData], associations: np.ndarray, max_count: int
) -> dict[int, ColumnData]:
    """Return the `max_count` candidates with the largest `associations[index]`, in the order of `candidates`."""
    selected = set(sorted(candidates, key=lambda index: -associations[index])[:max_count])
    return {index: column for index, column in candidates.items() if index in selected}


def _advance_splitmix64(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply the SplitMix64 hash to each of the uint64 `states`, and return the new states and a uniform from each."""
    states = states + np.uint64(0x9E3779B97F4A7C15)
    states = (states ^ (states >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    states = (states ^ (states >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    states = states ^ (states >> np.uint64(31))
    return states, (states >> np.uint64(11)) / 2.0**53  # A float64 holds the top 53 bits.
