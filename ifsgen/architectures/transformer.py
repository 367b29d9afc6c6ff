"""`transformer`."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from ifsgen.architectures.base import Architecture, ModelContext
from ifsgen.architectures.options import (
    HeadCount,
    OptionalHiddenDim,
    Radius,
    SkipWeight,
    TokenCount,
    Width,
    require_weight_memory,
    to_optional_radius,
)
from ifsgen.errors import IfsgenError
from ifsgen.systems import Block, Transformer


@dataclass(kw_only=True)
class TransformerArchitecture(Architecture):
    """As a layer or with `model.bare=true`, the paper's Transformer block, whose selector is its attention.

    That block alone has no certificate, so as a model this stands for noise followed by a deep Transformer.

    Attributes:
        context: `points` if each token is one data point, or `pieces` if the tokens are equal slices of one point.
        tokens: The number of tokens in a state.
        width: The embedding dimension.
        heads: The number of attention heads.
        hidden: The hidden dimension of the MLP, or 0 for no MLP.
        skip: The weight of the skip connection.
        radius: The radius of the ball that tokens are projected onto, which the Lipschitz bound needs.
        positions: Whether tokens have learned position embeddings.
    """

    context: Literal["points", "pieces"]
    tokens: TokenCount
    width: Width = 32
    heads: HeadCount
    hidden: OptionalHiddenDim
    skip: SkipWeight = 1.0
    radius: Radius = math.inf
    positions: bool = True

    splits_into_tokens = True

    @classmethod
    def get_default_layers(cls, name: str) -> list[str]:
        return ["mixing", "transformer_stream"]

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        if context.is_low_dimensional:
            # The data should fill at least 200 states.
            token_count = max(2, min(32, context.statistics.points // 200))
            return {"context": "points", "tokens": token_count, "heads": 4, "hidden": 32}

        # The largest divisor of the dimension up to 8. Without one, each coordinate is a token.
        dim = context.statistics.dim
        token_count = next((count for count in range(8, 1, -1) if dim % count == 0), dim)
        return {"context": "pieces", "tokens": token_count, "heads": 8, "hidden": 64}

    def build(self, dim: int) -> Block:
        if dim % self.tokens:
            raise IfsgenError(f"model.tokens={self.tokens} does not divide the dimension {dim}; choose a divisor.")
        if self.width % self.heads:
            raise IfsgenError(f"model.width={self.width} is not a multiple of model.heads={self.heads}; change one.")
        require_weight_memory(2 * self.width * (dim + 2 * self.width + self.hidden))
        return Transformer(
            dim // self.tokens,
            self.tokens,
            width=self.width,
            heads=self.heads,
            hidden=self.hidden,
            skip=self.skip,
            radius=to_optional_radius(self.radius),
            positions=self.positions,
            of_points=self.context == "points",
        )

    @property
    def points_per_state(self) -> int | None:
        return self.tokens if self.context == "points" else None
