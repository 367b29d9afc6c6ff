"""Architectures that users register as a build function and its default options."""

from collections.abc import Callable
from typing import Any

from ifsgen.architectures.base import Architecture, ModelContext, Recipe
from ifsgen.architectures.deep_networks import DeepNetworkArchitecture
from ifsgen.architectures.mixtures import get_mixture_recipe
from ifsgen.systems import Block, Shape, get_last_layer
from ifsgen.systems.residual_networks import ResidualNetwork

type DefaultOptions = dict[str, Any] | Callable[[Shape], dict[str, Any]]


class FunctionArchitecture(Architecture):
    """An architecture whose options are the keys of its defaults, and may hold any plain data.

    It has no recipe of its own, so it takes that of the built-in block that it returns, if it returns one.
    """

    def __init__(self, **options: Any) -> None:
        self.options = options

    @classmethod
    def get_recipe(cls, context: ModelContext, block: Block) -> Recipe:
        if isinstance(get_last_layer(block), ResidualNetwork):
            return DeepNetworkArchitecture.get_recipe(context, block)
        return get_mixture_recipe(context, block)


def create_function_architecture(
    build_function: Callable[..., Block], defaults: DefaultOptions | None = None
) -> type[Architecture]:
    """Create the architecture that calls `build_function(dim, **options)`.

    Args:
        build_function: Returns the block for states of `dim` numbers.
        defaults: The options with their default values, or a function of the data's `Shape` that returns them.
    """

    class RegisteredFunction(FunctionArchitecture):
        @classmethod
        def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
            return defaults(context.statistics) if callable(defaults) else dict(defaults or {})

        def build(self, dim: int) -> Block:
            return build_function(dim, **self.options)

    return RegisteredFunction
