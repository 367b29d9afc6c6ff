"""The base class of latent spaces."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ifsgen.data import Schema
from ifsgen.errors import IfsgenError
from ifsgen.latent.principal_whitening import MAX_DENSE_DIM, PrincipalWhitening, fit_principal_whitening
from ifsgen.latent.whitening import Whitening, fit_whitening
from ifsgen.runtime.devices import get_chunk_size
from ifsgen.runtime.distributed import broadcast_object
from ifsgen.runtime.loop import Session

CPU_CHUNK_SIZE = 2**18  # the number of data values that are encoded or decoded at a time; it fits a CPU's cache

# The keys in `space.safetensors` of each whitening's fields, in the order of the fields.
WHITENING_KEYS = {
    Whitening: ("whitening.mean", "whitening.forward", "whitening.inverse"),
    PrincipalWhitening: (
        "whitening.mean",
        "whitening.scales",
        "whitening.reflections",
        "whitening.weights",
        "whitening.spreads",
    ),
}


def is_image_shape(row_shape: Sequence[int]) -> bool:
    """Return whether rows of this shape are images, of shape `(height, width, channels)`."""
    return len(row_shape) == 3


class Space:
    """A map from rows of data to whitened float32 latents, and back.

    A subclass implements `to_codes` and `from_codes`, and takes its options as keyword-only arguments of its
    constructor. This class whitens the codes. A subclass that is fitted to the data also implements `learn`, `state`
    and `restore`.

    >>> class Logarithms(Space):
    ...     def to_codes(self, values):
    ...         return np.log(values)
    ...     def from_codes(self, codes):
    ...         return codes.exp().numpy()

    Args:
        shape: The shape of one row of data, such as `(column_count,)` or `(height, width, channels)`.
        device: The device on which the space may run a network.

    Attributes:
        whitening: The map between codes and latents. `fit_whitening` and `load_tensors` set it.
        schema: The columns of a user's points or table, or None. It is set before `learn` and `restore` are called.
        is_table: Whether the codes are those of a table's columns. Such codes are always fully whitened, and samples
            are evaluated and plotted column by column.
        max_whitening_rows: The number of training rows that are encoded to fit the whitening, or None for all.
    """

    whitening: Whitening | PrincipalWhitening
    schema: Schema | None = None
    is_table = False
    max_whitening_rows: int | None = None

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.shape = tuple(shape)
        self.device = device

    # What every subclass implements

    def to_codes(self, values: np.ndarray) -> np.ndarray:
        """Map rows of shape `(n, *self.shape)` to codes of shape `(n, code_count)`."""
        raise NotImplementedError

    def from_codes(self, codes: Tensor) -> np.ndarray:
        """Map float64 `codes` on the CPU, of shape `(n, code_count)`, to rows of shape `(n, *self.shape)`."""
        raise NotImplementedError

    # What a subclass implements if it is fitted to the data

    def learn(self, values: np.ndarray, rows: np.ndarray, session: Session) -> None:
        """Fit the space to `values[rows]`.

        Args:
            values: The whole dataset, which may be memory-mapped. The rows outside `rows` are held out: do not read
                them.
            rows: The indices of the training rows.
            session: The job, for its seed, its notes and its checkpoints.
        """

    def state(self) -> dict[str, Tensor]:
        """Return what `learn` fitted, to be stored in the run directory."""
        return {}

    def restore(self, state: dict[str, Tensor]) -> None:
        """Load the result of an earlier call of `state`."""

    # What a subclass may override

    def select_training_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return those of the training row indices `rows` that the space and the IFS are fitted to."""
        return rows

    def columns_from_codes(self, codes: Tensor, columns: Sequence[int]) -> np.ndarray:
        """Return `from_codes(codes)[:, columns]`. Override this to skip the work on the other columns."""
        return self.from_codes(codes)[:, columns]

    def to_comparable(self, latents: np.ndarray) -> np.ndarray:
        """Convert `latents` to a form in which two encodings of one row are equal. Override if encoding is random."""
        return latents

    def can_represent(self, values: np.ndarray) -> bool:
        """Return whether the rows `values` can be recovered from their latents, although columns may be dropped."""
        return not self.drops_columns or self.whitening.can_represent(self.to_codes(values))

    @property
    def description(self) -> str:
        """A noun phrase for the coordinates in which the report measures distances."""
        return f"the {self._describe_whitening()} codes of {type(self).__name__}"

    @property
    def unit(self) -> float | None:
        """The distance in the data that corresponds to a latent distance of 1, or None if there is no single one."""
        return None

    # What the rest of the library calls

    @property
    def dim(self) -> int:
        """The dimension of the latents."""
        return self.whitening.dim

    @property
    def is_pca_ordered(self) -> bool:
        """Whether the latents are principal components in order of variance, of which only the first are whitened."""
        return isinstance(self.whitening, PrincipalWhitening)

    @property
    def drops_columns(self) -> bool:
        """Whether the latents omit columns that were constant or linearly dependent in the training rows."""
        return not is_image_shape(self.shape) and self.dim < len(self.whitening.mean)

    def get_schema(self) -> Schema:
        """Return the columns of points or of a table. Data without a schema has numeric columns `x0`, `x1`, …"""
        return self.schema or Schema.from_names(None, self.shape[0])

    def fit_whitening(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Fit `whitening` to the codes of `values[rows]`. Every rank gets the result of rank 0."""
        codes = self._apply_in_chunks(self.to_codes, values, rows[: self.max_whitening_rows])
        if not np.isfinite(codes).all():
            raise IfsgenError(f"{type(self).__name__} gives codes that are not finite; check that it suits this data.")
        is_wide = codes.shape[1] > MAX_DENSE_DIM and not self.is_table
        self.whitening = broadcast_object(fit_principal_whitening(codes) if is_wide else fit_whitening(codes))

    def encode(self, values: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the float32 latents of `values[rows]`, or of all `values`, with the shape `(n, self.dim)`."""
        if values.shape[1:] != self.shape:
            raise IfsgenError(f"the model takes rows shaped {self.shape}, not {values.shape[1:]}; reshape the data.")

        def encode_chunk(chunk: np.ndarray) -> np.ndarray:
            return self.whitening.to_latents(self.to_codes(chunk)).astype(np.float32)

        with np.errstate(over="ignore"):  # An extreme row overflows float32, which the callers detect.
            return self._apply_in_chunks(encode_chunk, values, rows)

    def decode(self, latents: np.ndarray, columns: Sequence[int] | None = None) -> np.ndarray:
        """Map `latents` of shape `(n, self.dim)` to rows of data.

        Args:
            latents: The latents to decode.
            columns: The indices of the columns to return, or None for whole rows.

        Returns:
            For points and tables, float64 of shape `(n, column_count)`. For images, uint8 of shape
            `(n, height, width, channels)`.
        """
        if latents.ndim != 2 or latents.shape[1] != self.dim:
            raise IfsgenError(f"latents must be shaped (n, {self.dim}), not {latents.shape}; pass what encode returns.")

        def decode_chunk(chunk: np.ndarray) -> np.ndarray:
            codes = self.whitening.to_codes(torch.tensor(chunk, dtype=torch.float64))
            return self.from_codes(codes) if columns is None else self.columns_from_codes(codes, columns)

        return self._apply_in_chunks(decode_chunk, latents)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the contents of `space.safetensors`: the whitening and the subclass's `state`."""
        keys = WHITENING_KEYS[type(self.whitening)]
        whitening_tensors = {key: torch.from_numpy(array) for key, array in zip(keys, self.whitening, strict=True)}
        return whitening_tensors | self.state()

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Restore the fitted space from the result of `to_tensors`."""
        state = dict(tensors)
        whitening_class = PrincipalWhitening if "whitening.reflections" in state else Whitening
        self.whitening = whitening_class(*(state.pop(key).numpy() for key in WHITENING_KEYS[whitening_class]))
        self.restore(state)

    def _describe_whitening(self) -> str:
        """Return the beginning of a `description`, such as "16 whitened"."""
        return f"{self.dim} partly whitened" if self.is_pca_ordered else f"{self.dim} whitened"

    @torch.no_grad()
    def _apply_in_chunks(
        self, function: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `function(inputs[rows])`, or `function(inputs)`, holding only one chunk of the inputs in memory."""
        row_count = len(inputs if rows is None else rows)
        rows_per_chunk = max(1, get_chunk_size(CPU_CHUNK_SIZE, self.device) // math.prod(self.shape))
        outputs = np.empty(0)
        # An empty input is also passed to `function` once, which gives the output its shape and dtype.
        for start in range(0, max(1, row_count), rows_per_chunk):
            chunk = slice(start, start + rows_per_chunk)
            chunk_outputs = function(inputs[chunk if rows is None else rows[chunk]])
            if start == 0:
                outputs = np.empty((row_count, *chunk_outputs.shape[1:]), chunk_outputs.dtype)
            outputs[chunk] = chunk_outputs
        return outputs
