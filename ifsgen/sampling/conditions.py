"""Conditional sampling (`given=`) by rejection: samples that lack the given values are discarded.

If each mixture component belongs to one label, a condition on the label needs no rejection. The last step of each
chain then draws only the components of the given labels, which yields the same distribution.

The acceptance rate sets the batch size, and so affects the samples of a seed. For a condition on one column, it follows
from the counts that every run stores. For a joint condition, it is measured on the training rows if the run stores
them, and otherwise on pilot samples.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ifsgen.data.formatting import format_list
from ifsgen.data.labels import LABEL_KEY
from ifsgen.data.limits import MIN_GROUP_SIZE
from ifsgen.data.tabular.schema import Column, format_cell
from ifsgen.errors import IfsgenError
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.latent.summary import MAX_REFERENCE_ROWS, NO_VALUE_COUNTS, ValueCounts
from ifsgen.sampling.labels import NeighborLabelFilter, resolve_label_indices, restrict_to_labels
from ifsgen.systems import Block

# The number of proposals that a rare condition may require. Each limit takes a few minutes.
MAX_PROPOSAL_COUNT = 50_000_000
MAX_NEIGHBOR_PROPOSAL_COUNT = 5_000_000  # lower, as each proposal needs a nearest-neighbor search
MIN_UNLIMITED_ACCEPTANCE_RATE = 0.01  # a condition that is at least this common has no such limit
# Pilot samples are drawn until this many are accepted, or until there are `PILOT_FACTOR` for each reference row.
PILOT_MATCH_COUNT = 100
PILOT_FACTOR = 4
PILOT_BATCH_SIZE = 2**12
MAX_BATCH_SIZE = 2**17
# A batch is sized for slightly more samples than are missing, so that one batch usually suffices.
BATCH_MARGIN_FACTOR = 1.1
BATCH_MARGIN_COUNT = 20
# Sampling fails once the expected number of accepted samples exceeds `SHORTFALL_FACTOR * (accepted + SHORTFALL_COUNT)`.
SHORTFALL_FACTOR = 20
SHORTFALL_COUNT = 5

# Called as `iter_proposals(count, final_block)`, it yields `count` new latent samples in chunks.
type ProposalSource = Callable[[int, Block | None], Iterator[Tensor]]


class Condition:
    """The parsed value of `given=`, and the rejection sampler for it.

    Args:
        given: Maps a column, or `label`, to a value or to a list of allowed values. `None` is the missing value.
        data: The training data. Its rows are used only if the nearest ones decide a label, or if it `stores_rows`.
        columns: The columns that `given` can name.
        system: The trained system.
        iter_pilot_proposals: Draws samples that are independent of the caller's seed.
        stores_rows: The run's `data.store`.

    Raises:
        IfsgenError: If a name or a value is unknown, or fewer than `MIN_GROUP_SIZE` training rows satisfy `given`.
    """

    def __init__(
        self,
        given: Mapping[Any, Any],
        data: EncodedDataset,
        columns: Sequence[Column],
        system: Block,
        iter_pilot_proposals: ProposalSource,
        stores_rows: bool,
    ) -> None:
        labels = data.label_summary
        if not isinstance(given, Mapping):
            example = "sex:Male" if labels is None else f"{LABEL_KEY}:7"
            raise IfsgenError(f"given is {_format_value(given)}; give names and values, as in given={{{example}}}.")
        values_by_index = {_find_column_index(key, columns, labels is not None): value for key, value in given.items()}

        self.data = data
        self.description = _format_condition(values_by_index, columns)
        self.column_indices = [index for index in values_by_index if index is not None]
        self.allowed_values: list[np.ndarray] = []  # the encoded values for each of `column_indices`
        self.label_indices: np.ndarray | None = None
        self.filters: list[Callable[[Tensor], Tensor]] = []  # each maps latents to a boolean mask
        self.final_block: Block | None = None  # replaces the system in the last step of each chain
        self.max_proposal_count = MAX_PROPOSAL_COUNT

        for index in self.column_indices:
            value_counts = data.summary.value_counts.get(index, NO_VALUE_COUNTS)
            values = _to_list(values_by_index[index])
            self.allowed_values.append(
                np.array([_encode_value(value, columns[index], value_counts) for value in values])
            )
        if self.column_indices:
            self.filters.append(self._match_latents)
        if None in values_by_index and labels is not None:
            self.label_indices = resolve_label_indices(_to_list(values_by_index[None]), labels)
            self.final_block = restrict_to_labels(system, self.label_indices)

        needs_neighbors = self.label_indices is not None and self.final_block is None
        if needs_neighbors or (stores_rows and data.has_rows and len(values_by_index) > 1):
            match_count, reference_count = self._count_matching_rows()
        elif len(values_by_index) > 1:
            match_count, reference_count = self._estimate_matching_rows(iter_pilot_proposals)
        else:
            match_count, reference_count = self._look_up_matching_rows()
        if match_count < MIN_GROUP_SIZE:
            raise IfsgenError(
                f"fewer than {MIN_GROUP_SIZE} training rows have {self.description}, which is too rare; "
                "relax the condition."
            )
        self.acceptance_rate = match_count / reference_count

        if needs_neighbors:
            self.filters.append(NeighborLabelFilter(data.latents[:, : system.get_core().dim], self._match_labels()))
            self.max_proposal_count = MAX_NEIGHBOR_PROPOSAL_COUNT

    # The next three methods return the number of training rows that satisfy the condition, and the number of
    # reference rows. Those have the distribution of the proposals, so with a `final_block` they have the labels.

    def _look_up_matching_rows(self) -> tuple[float, int]:
        """Take the count for a condition on one column, or on the label alone, from the summary."""
        reference_count = self._get_reference_count()
        if not self.column_indices:
            return reference_count, reference_count
        values, row_counts = self.data.summary.value_counts.get(self.column_indices[0], NO_VALUE_COUNTS)
        return int(row_counts[_is_allowed(values, self.allowed_values[0])].sum()), reference_count

    def _count_matching_rows(self) -> tuple[float, int]:
        """Evaluate the condition on the training rows."""
        latents = self.data.latents[:MAX_REFERENCE_ROWS]
        is_match = np.ones(len(latents), bool)
        reference_count = len(latents)
        if self.column_indices:
            is_match &= self._match_cells(self.data.space.decode(latents, self.column_indices))
        if self.label_indices is not None:
            has_label = self._match_labels()[:MAX_REFERENCE_ROWS]
            is_match &= has_label
            if self.final_block is not None:
                reference_count = int(has_label.sum())
        return int(is_match.sum()), reference_count

    def _estimate_matching_rows(self, iter_pilot_proposals: ProposalSource) -> tuple[float, int]:
        """Scale the fraction of pilot samples that satisfy the condition to the number of reference rows."""
        reference_count = self._get_reference_count()
        accepted_count = 0
        proposal_count = 0
        while accepted_count < PILOT_MATCH_COUNT and proposal_count <= PILOT_FACTOR * reference_count:
            for chunk in iter_pilot_proposals(PILOT_BATCH_SIZE, self.final_block):
                accepted_count += len(self._apply_filters(chunk))
            proposal_count += PILOT_BATCH_SIZE
        return reference_count * accepted_count / proposal_count, reference_count

    def _get_reference_count(self) -> int:
        labels = self.data.label_summary
        if labels is None or self.label_indices is None:
            return self.data.summary.reference_count
        return min(MAX_REFERENCE_ROWS, sum(labels.row_counts[index] for index in set(self.label_indices.tolist())))

    def _match_labels(self) -> np.ndarray:
        """Return the mask of the training rows that have one of the given labels."""
        labels = self.data.training_labels
        assert labels is not None
        assert self.label_indices is not None
        return np.isin(labels.indices, self.label_indices)

    def _match_cells(self, cells: np.ndarray) -> np.ndarray:
        masks = [_is_allowed(column, allowed) for column, allowed in zip(cells.T, self.allowed_values, strict=True)]
        return np.all(masks, axis=0)

    def _match_latents(self, latents: Tensor) -> Tensor:
        cells = self.data.space.decode(latents.cpu().numpy(), self.column_indices)
        return torch.from_numpy(self._match_cells(cells))

    def iter_accepted_chunks(self, n: int, iter_proposals: ProposalSource) -> Iterator[Tensor]:
        """Yield the first `n` proposals that satisfy the condition, in chunks.

        Args:
            n: The number of samples.
            iter_proposals: Draws the samples.

        Raises:
            IfsgenError: If the condition is too rare for `n` samples, in the training data or in the samples.
        """
        if not self.filters:
            yield from iter_proposals(n, self.final_block)
            return

        rate = self.acceptance_rate
        if rate < MIN_UNLIMITED_ACCEPTANCE_RATE and n > self.max_proposal_count * rate:
            raise IfsgenError(
                f"only about 1 row in {1 / rate:,.0f} has {self.description}, which is too rare for {n:,} samples; "
                f"set n to at most {int(self.max_proposal_count * rate):,}, or relax the condition."
            )

        accepted_count = 0
        proposal_count = 0
        while accepted_count < n:
            if proposal_count * rate > SHORTFALL_FACTOR * (accepted_count + SHORTFALL_COUNT):
                raise IfsgenError(
                    f"only {accepted_count:,} of {proposal_count:,} samples had {self.description}, "
                    "which is too rare; relax the condition."
                )
            missing_count = n - accepted_count
            batch_size = min(MAX_BATCH_SIZE, int(BATCH_MARGIN_FACTOR * (missing_count + BATCH_MARGIN_COUNT) / rate))
            chunks = [self._apply_filters(chunk) for chunk in iter_proposals(batch_size, self.final_block)]
            accepted = torch.cat(chunks)[:missing_count]

            accepted_count += len(accepted)
            proposal_count += batch_size
            if len(accepted):
                yield accepted

    def _apply_filters(self, latents: Tensor) -> Tensor:
        for compute_mask in self.filters:
            if len(latents):
                latents = latents[compute_mask(latents).to(latents.device)]
        return latents


def _to_list(value: Any) -> list[Any]:
    """Return the items of a sequence, a set or an array, and wrap any other value in a list."""
    import pandas as pd

    is_collection = pd.api.types.is_list_like(value) and getattr(value, "ndim", 1) > 0
    return list(value) if is_collection and not isinstance(value, Mapping) else [value]


def _collapse_whitespace(text: str) -> str:
    """Put `text` on one line. Arrays and series print on several."""
    return " ".join(text.split())


def _format_value(value: Any) -> str:
    return _collapse_whitespace(repr(value))[:60]


def _format_condition(values_by_index: dict[int | None, Any], columns: Sequence[Column]) -> str:
    terms = [
        f"{LABEL_KEY if index is None else columns[index].name}={value}" for index, value in values_by_index.items()
    ]
    return _collapse_whitespace(", ".join(terms))


def _is_allowed(cells: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Compute `np.isin(cells, allowed)`, with NaN equal to NaN."""
    return np.isin(cells, allowed) | (np.isnan(cells) & np.isnan(allowed).any())


def _normalize_name(name: Any) -> str:
    return str(name).strip().casefold()


def _find_column_index(key: Any, columns: Sequence[Column], has_labels: bool) -> int | None:
    """Return the index of the column that `key` names, or `None` if it names the label.

    A column matches by its exact name, then by its name without case and surrounding spaces, then by its index.
    """
    if has_labels and _normalize_name(key) == LABEL_KEY:
        return None
    if not columns and not has_labels:
        raise IfsgenError("this model has no columns or labels to condition on; remove given.")

    names = [column.name for column in columns]
    for normalize in str, _normalize_name:
        normalized_names = [normalize(name) for name in names]
        if normalize(key) in normalized_names:
            return normalized_names.index(normalize(key))
    if str(key).isdecimal() and int(key) < len(columns):
        return int(key)

    choices = [LABEL_KEY, *names] if has_labels else names
    raise IfsgenError(f"given names {key!r}, which is no column of the model; choose among {format_list(choices, 20)}.")


def _encode_value(value: Any, column: Column, value_counts: ValueCounts) -> float:
    """Return the number that represents `value` in `column`.

    Raises:
        IfsgenError: If that value is not among the common values in `value_counts`.
    """
    import pandas as pd

    if not pd.api.types.is_scalar(value):
        raise IfsgenError(f"given has {_format_value(value)} for {column.name}; give a value, or a list of values.")

    spellings = [value]
    if isinstance(value, bool):  # the command line parses `true` as a boolean, even for a column of strings
        spellings += [format_cell(value).lower(), format_cell(value).upper()]
    for spelling in spellings:
        cell = pd.Series([spelling], dtype=object)
        encoded = column.encode(cell)
        is_valid = len(column.find_invalid_cells(cell, encoded)) == 0
        if is_valid and _is_allowed(value_counts.values, encoded).any():
            return float(encoded[0])

    levels = value_counts.values[np.argsort(-value_counts.row_counts, kind="stable")]
    common_levels = levels[~np.isnan(levels)]
    if len(common_levels):
        remedy = f"choose among {format_list(column.decode(common_levels).tolist(), 8)}"
    else:
        remedy = "condition on a discrete column"
    raise IfsgenError(f"{column.name}={value!r:.60} was never seen, or in too few training rows; {remedy}.")
