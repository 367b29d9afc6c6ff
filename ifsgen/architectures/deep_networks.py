"""`resnet_stream`, `softplus_stream` and `transformer_stream`: deep networks on a residual stream.

These are the second layers of `model=resnet`, `resnet_softplus` and `transformer`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from ifsgen.architectures.base import Architecture, Budget, ModelContext, Recipe
from ifsgen.architectures.mixtures import choose_mixture_size
from ifsgen.architectures.options import (
    ComponentCount,
    Depth,
    HeadCount,
    HiddenDim,
    TokenCount,
    Width,
    require_weight_memory,
)
from ifsgen.runtime.registry import Range
from ifsgen.systems import Block, DeepResNet, DeepTransformer, count_components
from ifsgen.systems.residual_networks import HEAD_DIM

DISTILLATION_LEARNING_RATE = 0.006


@dataclass(kw_only=True)
class DeepNetworkArchitecture(Architecture):
    """The options and the recipe that all deep networks share.

    Attributes:
        depth: The number of residual layers.
        width: The width of the residual stream.
        hidden: The hidden dimension of each layer's MLP.
        anchors: The number of mixture components, each of which is an input embedding with an output mean and scale.
    """

    depth: Depth
    width: Width
    hidden: HiddenDim
    anchors: ComponentCount

    supports_labels = True

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        if context.is_low_dimensional:
            depth = 2
            width = 32
        else:
            depth = 4
            # About three times the dimension, in multiples of 32.
            width = min(256, max(64, 64 * math.ceil(1.5 * context.statistics.dim / 32) - 32))
        # Components get their means from clusters of the data, which random initialization does not compute.
        component_count = 1 if context.requests_random_weights else choose_mixture_size(context).expert_count
        return {"depth": depth, "width": width, "hidden": 2 * width, "anchors": component_count}

    @classmethod
    def get_recipe(cls, context: ModelContext, block: Block) -> Recipe:
        # Without a noise layer, the network has no Gaussian input to map onto its components.
        has_noise_layer = block.get_autoregressive_coefficient() is not None
        component_count = count_components(block) if has_noise_layer else 0
        has_components = component_count > 1

        initializer = "distilled" if has_components else "random"
        initializer_options: dict[str, Any] = {}
        if context.choose_initializer(initializer) == "distilled":
            initializer_options["steps"] = _choose_distillation_step_count(context, block.dim, component_count)
            initializer_options["rate"] = DISTILLATION_LEARNING_RATE
        return Recipe(
            budget=_choose_budget(context, has_components),
            initializer=initializer,
            initializer_options=initializer_options,
            schedule="trapezoid",  # a deep network keeps improving for as long as it is trained
            optimizer="muon",
            anneals_from_random_weights=context.is_low_dimensional,
        )

    @property
    def component_count(self) -> int:
        return self.anchors


@dataclass(kw_only=True)
class DeepResNetArchitecture(DeepNetworkArchitecture):
    """Residual ReLU layers."""

    def build(self, dim: int) -> Block:
        return self._build_resnet(dim, threshold_scale=0.0)

    def _build_resnet(self, dim: int, threshold_scale: float) -> Block:
        require_weight_memory(2 * self.width * (dim + self.anchors + self.depth * self.hidden))
        return DeepResNet(dim, self.depth, self.width, self.hidden, self.anchors, threshold_scale)


@dataclass(kw_only=True)
class DeepSoftplusArchitecture(DeepResNetArchitecture):
    """Residual ReLU layers with random thresholds, whose means are softplus layers.

    Attributes:
        softness: The scale of the logistic thresholds.
    """

    softness: Annotated[float, Range(1e-6, 100)] = 0.02

    def build(self, dim: int) -> Block:
        return self._build_resnet(dim, threshold_scale=self.softness)


@dataclass(kw_only=True)
class DeepTransformerArchitecture(DeepNetworkArchitecture):
    """Transformer layers with sampled attention.

    Attributes:
        tokens: The number of tokens, each of which has `width` numbers and sees the whole state.
        heads: The number of attention heads.
    """

    tokens: TokenCount = 2
    heads: HeadCount = 1

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        # Two tokens double the cost of a layer, so there are fewer layers than in a ResNet.
        return super().get_default_options(context) | {"depth": 2 if context.is_low_dimensional else 3}

    def build(self, dim: int) -> Block:
        layer_size = 2 * self.heads * HEAD_DIM + self.hidden
        require_weight_memory(2 * self.width * ((dim + self.anchors) * self.tokens + self.depth * layer_size))
        return DeepTransformer(dim, self.depth, self.tokens, self.width, self.heads, self.hidden, self.anchors)


def _choose_distillation_step_count(context: ModelContext, dim: int, component_count: int) -> int:
    """More components and dimensions leave more to learn. A small `train.steps` shortens the distillation too."""
    train = context.config.train
    coordinates_per_step = 2 if train.seconds else 5
    step_count = 100 + round(component_count * min(32, dim) / coordinates_per_step)
    if train.steps:
        return min(step_count, 50 + 4 * train.steps)
    return step_count


def _choose_budget(context: ModelContext, has_components: bool) -> Budget:
    row_count = context.statistics.points
    if context.is_low_dimensional:
        batch_size = 1024
    elif row_count > 10_000:
        batch_size = 2048
    else:
        batch_size = 512

    if has_components:
        # The distillation has done most of the work, and a high learning rate would undo it.
        return Budget(batch_size, step_count=300, learning_rate=0.001)
    if context.is_low_dimensional:
        return Budget(batch_size, step_count=1500, learning_rate=0.01)
    return Budget(batch_size, step_count=min(1500, 300 + row_count // 16), learning_rate=0.006)
