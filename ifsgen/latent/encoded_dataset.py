"""A dataset as the IFS sees it: split, encoded by a fitted space, and stored in the run directory.

A finished run stores its rows only with `data.store=true`. Otherwise they are encoded again from the source, when they
are first used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ifsgen.config import ComponentConfig, Config
from ifsgen.data import Dataset, Schema, compute_fingerprint, split_rows
from ifsgen.data.labels import Labels
from ifsgen.errors import IfsgenError, translate_write_errors
from ifsgen.latent import SPACES, Space
from ifsgen.latent.summary import LabelSummary, RowSummary, count_common_values
from ifsgen.runtime import migrations
from ifsgen.runtime.distributed import broadcast_object
from ifsgen.runtime.loop import Session
from ifsgen.runtime.storage import DATA_FILE, LABELS_FILE, SOURCE_FILE, SPACE_FILE, SUMMARY_FILE, RunDirectory

MAX_LATENT_MAGNITUDE = 1e7  # Beyond this many standard deviations, float32 transport costs lose all precision.

# How many raw held-out rows the report uses.
MIN_EXAMPLE_COUNT = 16
MAX_EXAMPLE_COUNT = 2000
MAX_EXAMPLE_BYTES = 2**25

LATENTS_FILE = "latents.npy"
HELD_OUT_FILE = "held_out.npy"
SPLIT_FILE = "split.npy"
EXAMPLES_FILE = "examples.npy"
PICTURE_FILE = "picture.npy"
# The files with the contents of rows. `split.npy` holds only indices, and every run keeps it.
ROW_FILES = (LATENTS_FILE, HELD_OUT_FILE, EXAMPLES_FILE, LABELS_FILE, PICTURE_FILE)


@dataclass
class EncodedRows:
    """Everything that reveals rows of the data.

    Attributes:
        latents: The latents of the training rows, as float32 of shape `(training_count, space.dim)`.
        held_out: The latents of the held-out rows, as float32 of shape `(held_out_count, space.dim)`.
        examples: The first held-out rows before encoding, for the report.
        labels: The class labels of all rows, in the dataset's own order, or None.
        picture: For `data=picture`, the foreground mask, as bool of shape `(height, width)` with the top row first.
    """

    latents: np.ndarray
    held_out: np.ndarray
    examples: np.ndarray
    labels: Labels | None
    picture: np.ndarray | None

    @classmethod
    def from_dataset(cls, dataset: Dataset, space: Space, training_rows: np.ndarray, held_out_rows: np.ndarray) -> Self:
        """Encode the rows of `dataset` with the indices `training_rows` and `held_out_rows` in the fitted `space`."""
        values = dataset.values
        row_bytes: int = values[0].nbytes
        example_count = max(MIN_EXAMPLE_COUNT, min(MAX_EXAMPLE_COUNT, MAX_EXAMPLE_BYTES // row_bytes))
        return cls(
            latents=space.encode(values, training_rows),
            held_out=space.encode(values, held_out_rows),
            examples=np.asarray(values[held_out_rows[:example_count]]),
            labels=dataset.labels,
            picture=dataset.foreground_mask,
        )

    def save(self, directory: RunDirectory) -> dict[str, str]:
        """Write the `ROW_FILES` to `directory`, and return the checksums for `data.json`."""
        directory.write_array(LATENTS_FILE, self.latents)
        directory.write_array(HELD_OUT_FILE, self.held_out)
        directory.write_array(EXAMPLES_FILE, self.examples)
        save_labels(directory, self.labels)
        if self.picture is not None:
            directory.write_array(PICTURE_FILE, self.picture)
        return {"latents": compute_fingerprint(self.latents), "held_out": compute_fingerprint(self.held_out)}

    @classmethod
    def load(cls, directory: RunDirectory, metadata: dict[str, Any]) -> Self:
        """Read what `save` wrote to `directory`, whose `data.json` holds `metadata`."""
        return cls(
            latents=_read_verified_array(directory, LATENTS_FILE, metadata),
            held_out=_read_verified_array(directory, HELD_OUT_FILE, metadata),
            examples=directory.read_array(EXAMPLES_FILE),
            labels=load_labels(directory),
            picture=directory.read_array(PICTURE_FILE) if metadata["picture"] else None,
        )


class RowSource(NamedTuple):
    """What a run without stored rows has instead: their `summary`, and `read_dataset(seed)`, which reads the source."""

    summary: RowSummary
    read_dataset: Callable[[int], Dataset]


class EncodedDataset:
    """A fitted space, with the training rows and the held-out rows.

    The properties `latents`, `held_out`, `examples`, `labels` and `picture` are the fields of `rows`. Sampling uses
    only `summary`, so it never reads the source.

    Args:
        space: The space, fitted to the training rows alone.
        split: The dataset's row index for each row of `latents`, followed by that for each row of `held_out`.
        metadata: The contents of `data.json`: the row `shape`, the `columns` and their `schema`, the number of `maps`
            of a generated fractal, whether there is a `picture`, the `notes` on reading and encoding, the number of
            `merged_duplicates`, the `seed`, the data's `fingerprint` and the `checksums` of the arrays.
        rows: The rows, or their source.
    """

    def __init__(
        self, space: Space, split: np.ndarray, metadata: dict[str, Any], rows: EncodedRows | RowSource
    ) -> None:
        self.space = space
        self.split = split
        self.metadata = metadata
        self._rows = rows
        if isinstance(rows, RowSource):
            self.summary = rows.summary
            self.label_summary = rows.summary.labels

    @property
    def has_rows(self) -> bool:
        """Whether `rows` is in memory."""
        return isinstance(self._rows, EncodedRows)

    @property
    def rows(self) -> EncodedRows:
        return self.load_rows()

    def load_rows(self) -> EncodedRows:
        """Return the rows. If they are not in memory, read and verify the source, or raise `IfsgenError`."""
        if isinstance(self._rows, RowSource):
            return self.restore_rows(self._rows.read_dataset(self.metadata["seed"]))
        return self._rows

    @property
    def latents(self) -> np.ndarray:
        return self.rows.latents

    @property
    def held_out(self) -> np.ndarray:
        return self.rows.held_out

    @property
    def examples(self) -> np.ndarray:
        return self.rows.examples

    @property
    def picture(self) -> np.ndarray | None:
        return self.rows.picture if self.metadata["picture"] else None

    @property
    def labels(self) -> Labels | None:
        if self.label_summary is None:
            return None
        if self.rows.labels is None:
            raise IfsgenError(
                "this needs the label of each training row, which the run does not store; "
                "pass labels= with the data, to ifsgen.load or ifsgen.fit."
            )
        return self.rows.labels

    @property
    def training_labels(self) -> Labels | None:
        """The class labels of the rows of `latents`, or None."""
        return None if self.labels is None else self.labels.select_rows(self.split[: len(self.latents)])

    @cached_property
    def label_summary(self) -> LabelSummary | None:
        """`summary.labels`, without the cost of counting the values of the columns."""
        labels = self.rows.labels
        return None if labels is None else LabelSummary.from_labels(labels, self.split[: len(self.latents)])

    @cached_property
    def summary(self) -> RowSummary:
        """The counts that sampling needs."""
        picture_shape = None if self.picture is None else list(self.picture.shape)
        value_counts = count_common_values(self.space, self.latents)
        return RowSummary(len(self.latents), value_counts, self.label_summary, picture_shape)

    def restore_rows(self, dataset: Dataset) -> EncodedRows:
        """Verify that `dataset` is the run's data, and set `rows` from it unless they are in memory.

        Raises:
            IfsgenError: If its values or its labels differ from those that the run was trained on.
        """
        if dataset.compute_fingerprint() != self.metadata["fingerprint"]:
            raise IfsgenError(
                "the data has changed since this run was trained, as its SHA-256 hash differs; "
                "restore it, or pass the original as ifsgen.load(path, data=...)."
            )
        label_summary = self.label_summary
        if label_summary is None:
            dataset = replace(dataset, labels=None)
        elif dataset.labels is not None and not label_summary.matches(dataset.labels):
            raise IfsgenError("this run was trained with other labels; give the same ones.")

        if isinstance(self._rows, RowSource):
            training_rows, held_out_rows = np.split(self.split, [self.summary.training_count])
            self._rows = EncodedRows.from_dataset(dataset, self.space, training_rows, held_out_rows)
        return self._rows

    def replace_labels(self, labels: Labels | None) -> "EncodedDataset":
        """Return a copy whose rows have other `labels`."""
        return EncodedDataset(self.space, self.split, self.metadata, replace(self.rows, labels=labels))

    def save(self, directory: RunDirectory, *, store_rows: bool) -> None:
        """Write the space and the split to `directory`, with the rows or else with their summary."""
        directory.write_tensors(SPACE_FILE, self.space.to_tensors())
        checksums = {"split": compute_fingerprint(self.split)}
        if store_rows:
            rows = replace(self.rows, labels=self.labels)  # this raises if the labels were not restored
            checksums |= rows.save(directory)
        else:
            self.summary.save(directory)
        directory.write_array(SPLIT_FILE, self.split)
        # This file is written last, because its presence means that the others are complete.
        directory.write_json(DATA_FILE, self.metadata | {"checksums": checksums})

    def delete_stored_rows(self, directory: RunDirectory) -> None:
        """Replace the rows in `directory` by their summary. `load` ignores any rows once the summary exists."""
        self.summary.save(directory)
        with translate_write_errors(directory.path):
            for file_name in ROW_FILES:
                (directory.path / file_name).unlink(missing_ok=True)

    @classmethod
    def load(
        cls, directory: RunDirectory, config: Config, device: torch.device, read_dataset: Callable[[int], Dataset]
    ) -> Self:
        """Read what `save` wrote.

        Args:
            directory: The run directory.
            config: Its config.
            device: The device for the space.
            read_dataset: Reads the source, given the seed of generated data. It is not called here.
        """
        with directory.guard_read(DATA_FILE):
            metadata = migrations.migrate_data_metadata(directory.read_json(DATA_FILE))
            schema = Schema.from_json(metadata["schema"]) if metadata["schema"] else None

        with directory.guard_read(SPACE_FILE):
            config = migrations.migrate_space_config(config, metadata["shape"])
            space = create_space(config, metadata["shape"], device)
            space.schema = schema
            tensors, _ = directory.read_tensors(SPACE_FILE)
            space.load_tensors(migrations.migrate_space_tensors(tensors, config.space.name))

        split = _read_verified_array(directory, SPLIT_FILE, metadata)
        if not directory.has_file(SUMMARY_FILE) and (config.data.store or directory.has_file(LATENTS_FILE)):
            return cls(space, split, metadata, EncodedRows.load(directory, metadata))
        return cls(space, split, metadata, RowSource(RowSummary.load(directory), read_dataset))


def split_dataset(
    dataset: Dataset, fingerprint: str, config: Config, session: Session
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training rows and of the held-out rows.

    The first call for a run records the data's `fingerprint` in `source.json`, and a resumed run must match it. With
    another split, a partly trained space would already have seen rows that are then held out.

    Raises:
        IfsgenError: If the run began with other data.
    """
    directory = session.run_directory
    source: dict[str, Any] = {"fingerprint": fingerprint, "copies_together": True}
    if directory and broadcast_object(directory.has_file(SOURCE_FILE)):
        stored_source = directory.read_json(SOURCE_FILE) if session.writable_directory else {}
        source = migrations.migrate_source_record(broadcast_object(stored_source))
        if source.get("fingerprint") != fingerprint:
            raise IfsgenError(f"the data has changed since {directory.path} began; restore it, or start a new run.")
    elif session.writable_directory:
        session.writable_directory.write_json(SOURCE_FILE, source)

    assert config.data.held_out is not None
    return split_rows(dataset.values, config.data.held_out, config.seed, group_duplicates=source["copies_together"])


def encode_dataset(
    dataset: Dataset,
    fingerprint: str,
    splits: Sequence[np.ndarray],
    config: Config,
    session: Session,
    fitted_space: Space | None = None,
) -> EncodedDataset:
    """Fit a space to the training rows of `dataset`, and encode the training rows and the held-out rows.

    Args:
        dataset: The data to encode.
        fingerprint: The fingerprint of `dataset`, to be stored with the result.
        splits: The indices of the training rows and of the held-out rows, from `split_dataset`.
        config: A config whose `space` and `autoencoder` settings are resolved.
        session: The job that fits the space.
        fitted_space: A space that was fitted to other data, to use instead. Only its whitening is fitted again.

    Raises:
        IfsgenError: If a row is so far from the others that its latent exceeds `MAX_LATENT_MAGNITUDE`.
    """
    values = dataset.values
    training_rows, held_out_rows = splits

    space = fitted_space or create_space(config, values.shape[1:], session.device)
    space.schema = dataset.schema
    split_count = len(training_rows)
    training_rows = space.select_training_rows(values, training_rows)
    duplicate_count = split_count - len(training_rows)
    if duplicate_count:  # The space has warned the user if they are many, so this is only recorded.
        session.notes.append(
            f"{duplicate_count:,} of the {split_count:,} training rows are duplicates and were merged."
        )
    if fitted_space is None:
        space.learn(values, training_rows, session)
    space.fit_whitening(values, training_rows)

    rows = EncodedRows.from_dataset(dataset, space, training_rows, held_out_rows)
    _reject_extreme_rows(rows.latents, training_rows)
    _reject_extreme_rows(rows.held_out, held_out_rows)

    metadata = {
        "shape": list(space.shape),
        "columns": dataset.columns,
        "schema": None if dataset.schema is None else dataset.schema.to_json(),
        "maps": dataset.map_count,
        "picture": dataset.foreground_mask is not None,
        "notes": list(session.notes),
        "merged_duplicates": duplicate_count,
        "seed": config.seed,
        "fingerprint": fingerprint,
    }
    return EncodedDataset(space, np.concatenate([training_rows, held_out_rows]), metadata, rows)


def create_space(config: Config, shape: Sequence[int], device: torch.device) -> Space:
    """Create the unfitted space that the resolved `config` names, for rows of this `shape`."""
    component = config.space
    if component.name == "autoencoder":  # Its options are the settings `autoencoder.*`, not `space.*`.
        options = {key: getattr(config.autoencoder, key) for key in SPACES.get_option_defaults("autoencoder")}
        component = ComponentConfig(name="autoencoder", **options)
    return SPACES.create(component, shape, device)


def save_labels(directory: RunDirectory, labels: Labels | None) -> None:
    """Write the class `labels` to `directory`, if there are any."""
    if labels is not None:
        directory.write_tensors(LABELS_FILE, {"codes": torch.from_numpy(labels.indices)}, info=labels.names)


def load_labels(directory: RunDirectory) -> Labels | None:
    """Read the class labels from `directory`, or return None if the run has none."""
    if not directory.has_file(LABELS_FILE):
        return None
    with directory.guard_read(LABELS_FILE):
        tensors, names = directory.read_tensors(LABELS_FILE)
        return Labels(tensors["codes"].numpy(), list(names))


def _read_verified_array(directory: RunDirectory, file_name: str, metadata: dict[str, Any]) -> np.ndarray:
    """Read an array, and verify its checksum in `metadata`. Runs before format 3 have none for the split."""
    array = directory.read_array(file_name)
    with directory.guard_read(file_name):
        if metadata["checksums"].get(file_name.removesuffix(".npy")) not in (None, compute_fingerprint(array)):
            raise ValueError("checksum mismatch")
    return array


def _reject_extreme_rows(latents: np.ndarray, row_indices: np.ndarray) -> None:
    magnitudes = np.abs(latents).max(1)
    if not magnitudes.max() < MAX_LATENT_MAGNITUDE:  # The negation also catches NaN.
        row_number = row_indices[magnitudes.argmax()] + 1
        raise IfsgenError(
            f"row {row_number} is over {MAX_LATENT_MAGNITUDE:,.0f} times farther out than the rest of the data; "
            "remove it if it stands for a missing value, or take logarithms."
        )
