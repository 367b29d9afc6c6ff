"""`resnet` and `resnet_softplus`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ifsgen.architectures.base import Architecture, ModelContext
from ifsgen.architectures.options import HiddenDim, SkipWeight, require_weight_memory
from ifsgen.systems import Block, ResNet, SoftplusResNet


@dataclass(kw_only=True)
class ResNetArchitecture(Architecture):
    """As a layer or with `model.bare=true`, the paper's residual ReLU block.

    That block alone has too little variety, so as a model this stands for noise followed by a deep ResNet.

    Attributes:
        hidden: The hidden dimension.
        skip: The weight of the skip connection, which is a lower bound on every provable contraction constant.
        bias: Whether the linear maps have biases.
    """

    hidden: HiddenDim
    skip: SkipWeight = 1.0
    bias: bool = True

    block_class: ClassVar[type[ResNet]] = ResNet

    @classmethod
    def get_default_layers(cls, name: str) -> list[str]:
        return ["mixing", "resnet_stream"]

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        return {"hidden": max(64, 4 * context.statistics.dim)}

    def build(self, dim: int) -> Block:
        require_weight_memory(2 * dim * self.hidden)
        return self.block_class(dim, self.hidden, self.skip, self.bias)


class SoftplusResNetArchitecture(ResNetArchitecture):
    """The same with random thresholds, so that the mean of each layer is a softplus layer."""

    block_class = SoftplusResNet

    @classmethod
    def get_default_layers(cls, name: str) -> list[str]:
        return ["mixing", "softplus_stream"]
