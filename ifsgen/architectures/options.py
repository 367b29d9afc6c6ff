"""The ranges of the options that several architectures share, and the checks that their `build` methods make."""

import math
from typing import Annotated

from ifsgen.runtime.memory import require_memory
from ifsgen.runtime.registry import Range

MAX_LAYER_COUNT = 64
# The weight, its gradient, the optimizer's state, and the float64 copy on which a certificate is computed.
BYTES_PER_WEIGHT = 40

ComponentCount = Annotated[int, Range(1, 4096)]
Depth = Annotated[int, Range(1, MAX_LAYER_COUNT)]
Width = Annotated[int, Range(1, 2**14)]
HiddenDim = Annotated[int, Range(1, 2**16)]
OptionalHiddenDim = Annotated[int, Range(0, 2**16)]
TokenCount = Annotated[int, Range(1, 1024)]
HeadCount = Annotated[int, Range(1, 256)]
Radius = Annotated[float, Range(1e-3, math.inf)]
SkipWeight = Annotated[float, Range(0, 1)]


def to_optional_radius(radius: float) -> float | None:
    """Convert a setting, in which `inf` means no ball, to a block's argument, in which None does."""
    return None if math.isinf(radius) else radius


def require_weight_memory(weight_count: int) -> None:
    """Raise `IfsgenError` if `weight_count` weights cannot be trained in the available memory."""
    remedy = "lower model.experts, model.hidden, model.width or model.depth"
    require_memory(BYTES_PER_WEIGHT * weight_count, "this model", remedy)
