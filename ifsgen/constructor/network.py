"""The network φ_k as a torch module, and its safetensors file."""

import json
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ifsgen.constructor.level_weights import Weights
from ifsgen.constructor.validation import validate_level, validate_number
from ifsgen.errors import IfsgenError, translate_write_errors

MAX_PARAMETER_COUNT = 50_000_000  # 400 MB in float64
MAX_ROW_MAJOR_POINTS = 1024  # above this count, `_apply_column_major` is faster
CHUNK_ACTIVATION_COUNT = 2**16  # the activations of one layer for one chunk of points fit in the CPU cache
MIN_CHUNK_SIZE = 256  # points; amortizes the overhead of each layer's call

_FILE_FORMAT = "ifsgen.indicator/1"
# That format stores the parameters of `Indicator.stacks` under another prefix.
_STACKS_PREFIX = "stacks."
_STORED_STACKS_PREFIX = "blocks."


def _create_linear_layer(matrix: np.ndarray) -> nn.Linear:
    """Create a frozen layer from a matrix whose last column is the bias."""
    # On the meta device, the layer's initialization does not consume torch's global random state.
    layer = nn.Linear(matrix.shape[1] - 1, matrix.shape[0], device="meta")
    layer.weight = nn.Parameter(torch.tensor(matrix[:, :-1]).contiguous(), requires_grad=False)
    layer.bias = nn.Parameter(torch.tensor(matrix[:, -1]).contiguous(), requires_grad=False)
    return layer


def _apply_column_major(stack: nn.Sequential, state: Tensor) -> Tensor:
    """Compute `stack(state)` with one point in each column, which is over twice as fast for narrow layers."""
    state = state.T
    for layer in stack:
        state = torch.addmm(layer.bias[:, None], layer.weight, state) if isinstance(layer, nn.Linear) else layer(state)
    return state.T


class Indicator(nn.Module):
    """The network φ_k, which is ≥ 0 exactly on C_k. Create one with `indicator` or `load_indicator`.

    It maps points of shape `(..., dimension)` and of any real dtype to float64 values of shape `(...)`.
    Only the sign of a value is meaningful.

    Attributes:
        k: The number of levels.
        recurrent: Whether all levels share one stack.
        facts: A description of the construction: the system, C₀ and its kind, δ, and the allowance for rounding.
        entry: The first layer.
        stacks: The Linear and ReLU layers of each level.
        head: The last layer.

    >>> from ifsgen.constructor import indicator
    >>> phi = indicator("cantor", k=2)
    >>> (phi.levels([0.15]) >= 0).tolist()  # 0.15 is in the first third, but in the middle third of that
    [[True, False]]
    """

    def __init__(self, weights: Weights, k: int, recurrent: bool, facts: dict[str, Any]) -> None:
        super().__init__()
        self.k = validate_level(k)
        self.recurrent = bool(recurrent)
        self.facts = facts

        stack_count = 1 if recurrent else k
        if stack_count * sum(matrix.size for matrix in weights.layers) > MAX_PARAMETER_COUNT:
            raise IfsgenError(f"the unrolled φ_{k} has over {MAX_PARAMETER_COUNT:,} parameters; use recurrent=true")
        stack = nn.Sequential()
        for matrix in weights.layers:
            stack.append(_create_linear_layer(matrix))
            stack.append(nn.ReLU(inplace=True))

        self.entry = _create_linear_layer(weights.entry)
        self.stacks = nn.ModuleList(deepcopy(stack) for _ in range(stack_count))
        self.head = _create_linear_layer(weights.head)

    def _iter_level_stacks(self) -> Iterator[Any]:
        """Yield the `nn.Sequential` of each of the `k` levels."""
        return (self.stacks[0 if self.recurrent else level] for level in range(self.k))

    def sequential(self) -> nn.Sequential:
        """Return the same layers as one `nn.Sequential`, which maps float64 `(n, dimension)` to `(n, 1)`."""
        hidden_layers = [layer for stack in self._iter_level_stacks() for layer in stack]
        return nn.Sequential(self.entry, *hidden_layers, self.head)

    @property
    def width(self) -> int:
        """The largest number of inputs or outputs of a layer."""
        return max(max(layer.weight.shape) for layer in self.modules() if isinstance(layer, nn.Linear))

    @property
    def depth(self) -> int:
        """The number of ReLU layers that a point passes through."""
        return sum(isinstance(layer, nn.ReLU) for stack in self._iter_level_stacks() for layer in stack)

    def _validate_points(self, points: Tensor | ArrayLike) -> Tensor:
        """Return `points` as a real tensor of shape `(..., dimension)`."""
        if not isinstance(points, Tensor):
            try:
                points = torch.from_numpy(np.array(points, order="C"))
            except (TypeError, ValueError) as error:
                raise IfsgenError("the points are not numeric; give a tensor or an array of shape (n, d)") from error

        dimension = self.entry.in_features
        if dimension == 1 and points.ndim <= 1:
            points = points[..., None]
        if points.shape[-1:] != (dimension,) or points.is_complex():
            raise IfsgenError(
                f"the points have dtype {points.dtype} and shape {tuple(points.shape)}; "
                f"give real rows of {dimension} coordinates"
            )
        return points

    def _evaluate_chunk(self, points: Tensor, all_levels: bool) -> Tensor:
        state = self.entry(points.to(self.entry.weight))
        values = []
        for level, stack in enumerate(self._iter_level_stacks(), 1):
            state = _apply_column_major(stack, state) if len(points) > MAX_ROW_MAJOR_POINTS else stack(state)
            if all_levels or level == self.k:
                values.append(self.head(state))
        return torch.cat(values, 1)

    def _evaluate_points(self, points: Tensor | ArrayLike, all_levels: bool) -> Tensor:
        """Return `φ_1, …, φ_k`, or only `φ_k`, along the last axis."""
        if self.entry.weight.dtype != torch.float64:
            raise IfsgenError("φ_k was cast below float64, which makes its sign unreliable; build or load it again")
        points = self._validate_points(points)

        chunk_size = max(MIN_CHUNK_SIZE, CHUNK_ACTIVATION_COUNT // self.width)
        chunks = points.reshape(-1, points.shape[-1]).split(chunk_size)
        if points.requires_grad and torch.is_grad_enabled():
            # The backward pass recomputes each chunk, so that only one chunk's activations are stored at a time.
            values = [checkpoint(self._evaluate_chunk, chunk, all_levels, use_reentrant=False) for chunk in chunks]
        else:
            values = [self._evaluate_chunk(chunk, all_levels) for chunk in chunks]
        return torch.cat(values).reshape(*points.shape[:-1], self.k if all_levels else 1)

    def forward(self, points: Tensor | ArrayLike) -> Tensor:
        return self._evaluate_points(points, all_levels=False)[..., 0]

    def levels(self, points: Tensor | ArrayLike) -> Tensor:
        """Evaluate `φ_1, …, φ_k` in one pass. Points of shape `(..., dimension)` give values of shape `(..., k)`."""
        return self._evaluate_points(points, all_levels=True)

    def _append_ramp(self, low: float, high: float) -> nn.Sequential:
        """Return the layers followed by the paper's equation 32, which is 0 where `φ ≤ low` and 1 where `φ ≥ high`."""
        hinges = _create_linear_layer(np.array([[1, -low], [1, -high]]) / (high - low))
        difference = _create_linear_layer(np.array([[1.0, -1.0, 0.0]]))
        ramp = nn.Sequential(hinges, nn.ReLU(), difference)
        return self.sequential() + ramp.to(self.entry.weight.device)

    def closed_indicator(self, t: float) -> nn.Sequential:
        """Build the network of Lemma 1, which is 1 on C_k and tends to 0 elsewhere as `t → ∞`.

        It is one layer deeper than φ_k, and maps float64 `(n, dimension)` to `(n, 1)`.
        """
        t = validate_number("t", t, 1e-12, 1e12)
        return self._append_ramp(-2 / t, -1 / t)

    def open_indicator(self, eta: float) -> nn.Sequential:
        """Build the network of Theorem 2, which tends to the indicator of the open cells as δ and `eta` tend to 0.

        It is one layer deeper than φ_k, and maps float64 `(n, dimension)` to `(n, 1)`.
        """
        eta = validate_number("eta", eta, 1e-12, 1e12)
        # The head adds the rounding allowance so that φ_k accepts boundary points. Here they must give 0.
        low = 2 * self.facts["rounding"]
        return self._append_ramp(low, low + eta)

    def save(self, path: str | Path) -> None:
        """Write a safetensors file that `load_indicator` reads."""
        settings = json.dumps({"k": self.k, "recurrent": self.recurrent, "facts": self.facts})
        tensors = {
            key.replace(_STACKS_PREFIX, _STORED_STACKS_PREFIX): value for key, value in self.state_dict().items()
        }
        content = safetensors.torch.save(tensors, {"format": _FILE_FORMAT, "settings": settings})
        with translate_write_errors(Path(path)):
            Path(path).write_bytes(content)


def _extract_weights(state_dict: dict[str, Tensor]) -> Weights:
    """Return the matrices of the entry, of the first stack and of the head."""

    def get_matrix(layer_name: str) -> np.ndarray:
        return np.c_[state_dict[f"{layer_name}.weight"].numpy(), state_dict[f"{layer_name}.bias"].numpy()]

    first_stack_prefix = f"{_STACKS_PREFIX}0."
    layer_count = sum(key.startswith(first_stack_prefix) and key.endswith(".weight") for key in state_dict)
    layers = [get_matrix(f"{first_stack_prefix}{2 * index}") for index in range(layer_count)]  # odd indices are ReLUs
    return Weights(get_matrix("entry"), layers, get_matrix("head"))


def load_indicator(path: str | Path) -> Indicator:
    """Load the network that `Indicator.save` or the `construct` command wrote to `path`.

    Raises:
        IfsgenError: If the file is missing or does not contain such a network.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if metadata.get("format") != _FILE_FORMAT:
            raise ValueError(f"its format is not {_FILE_FORMAT}")
        settings = json.loads(metadata["settings"])
        tensors = safetensors.torch.load_file(path)
        state_dict = {key.replace(_STORED_STACKS_PREFIX, _STACKS_PREFIX): value for key, value in tensors.items()}

        network = Indicator(_extract_weights(state_dict), settings["k"], settings["recurrent"], settings["facts"])
        network.load_state_dict(state_dict)
        network(torch.zeros(1, network.entry.in_features))  # checks that the shapes of the layers are compatible
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:120]
        raise IfsgenError(f"cannot load φ_k from {path} ({cause}); give a file that construct wrote") from error
    return network
