"""The space of points and embeddings, in which a row is its own codes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ifsgen.data.limits import MAX_COLUMNS
from ifsgen.data.splitting import drop_duplicate_rows
from ifsgen.data.tabular.rounding import infer_decimals
from ifsgen.errors import IfsgenError
from ifsgen.latent.principal_whitening import MAX_DENSE_DIM
from ifsgen.latent.space import Space, is_image_shape
from ifsgen.runtime.loop import Session

NOT_ROUNDED = -1  # in `PointSpace.decimals`


class PointSpace(Space):
    """Rows of numbers, which are only whitened. Samples of a user's points keep each column's sign and decimals.

    A sampled value of the wrong sign is negated, which moves it closer to every training row. Embeddings, which have
    more than `MAX_COLUMNS` columns, are neither negated nor rounded, because negation would remove much of their
    variance.

    Attributes:
        signs: For each column, 1 if it has no negative value, −1 if it has no positive value, and otherwise 0.
        decimals: For each column, the number of decimals of its values, or `NOT_ROUNDED`. Both arrays are empty if
            samples are left as they are.
    """

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        super().__init__(shape, device)
        if is_image_shape(shape):
            raise IfsgenError("space=points takes points and this data is images; remove it.")
        self.signs = np.empty(0, np.int64)
        self.decimals = np.empty(0, np.int64)

    def select_training_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Drop the duplicates among wide rows.

        A low-dimensional point may be repeated to give it more weight. An embedding is repeated only because its
        record was duplicated.
        """
        if self.shape[0] <= MAX_DENSE_DIM:
            return rows
        return drop_duplicate_rows(values, rows, "draw more of it with labels and given=")

    def learn(self, values: np.ndarray, rows: np.ndarray, session: Session) -> None:
        columns = self.schema.columns if self.schema else []
        for index, column in enumerate(columns):
            if column.is_category or np.isnan(values[:, index]).any():
                raise IfsgenError(
                    f"space=points takes no categories or missing values, as in {column.name!r}; remove it."
                )
        if self.shape[0] > MAX_COLUMNS:
            return

        signs = []
        decimals = []
        for index, column in enumerate(columns):
            column_values = values[rows, index]
            signs.append(int(column_values.min() >= 0) - int(column_values.max() <= 0))
            column_decimals = None if column.kind == "continuous" else infer_decimals(column_values)
            decimals.append(NOT_ROUNDED if column_decimals is None else column_decimals)
        self.signs = np.array(signs, np.int64)
        self.decimals = np.array(decimals, np.int64)

    def to_codes(self, values: np.ndarray) -> np.ndarray:
        if np.isnan(values).any():
            raise IfsgenError("this data has missing values (NaN), and the training data had none; drop those rows.")
        return values

    def from_codes(self, codes: Tensor) -> np.ndarray:
        points = codes.numpy()
        for column_values, sign, decimals in zip(points.T, self.signs, self.decimals, strict=False):
            if sign:
                np.copysign(column_values, sign, out=column_values)
            if decimals != NOT_ROUNDED:
                column_values[:] = column_values.round(decimals) + 0.0  # Adding 0 turns −0.0 into 0.0.
        return points

    def state(self) -> dict[str, Tensor]:
        return {"signs": torch.from_numpy(self.signs), "decimals": torch.from_numpy(self.decimals)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.signs = state["signs"].numpy()
        self.decimals = state["decimals"].numpy()

    @property
    def unit(self) -> float | None:
        return self.whitening.unit

    @property
    def description(self) -> str:
        description = "the data's own space" if self.unit else f"the data's {self._describe_whitening()} coordinates"
        if self.drops_columns:
            description += ", without the columns that were constant or dependent in training"
        return description
