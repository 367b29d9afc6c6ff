"""The contract of an architecture."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ifsgen.config import Config
from ifsgen.systems import Block, Shape

# Up to this dimension, data is a curve, a surface or a fractal whose fine structure matters more than its moments.
MAX_LOW_DIM = 3
# The cost of `loss=sinkhorn` grows with the square of the batch size.
SINKHORN_BATCH_SIZE = 256


@dataclass(frozen=True)
class ModelContext:
    """Everything that an architecture's defaults may depend on.

    Attributes:
        statistics: The dimension, row count and norms of the training data.
        layers: The architectures of all the model's layers, in order.
        config: The run's settings, in which the user's own choices can be read.
        output_radius: The radius of the ball that holds the model's outputs, if a noise certificate needs one.
    """

    statistics: Shape
    layers: tuple[type["Architecture"], ...]
    config: Config
    output_radius: float | None = None

    @property
    def is_low_dimensional(self) -> bool:
        return self.statistics.dim <= MAX_LOW_DIM

    @property
    def is_single_layer(self) -> bool:
        return len(self.layers) == 1

    @property
    def starts_with_noise(self) -> bool:
        return self.layers[0].injects_noise

    @property
    def is_noise_then_mixture(self) -> bool:
        """Whether the model is a noise injection followed by one mixture whose gate ignores the state."""
        return len(self.layers) == 2 and self.starts_with_noise and self.layers[1].is_independent_mixture

    @property
    def requests_random_weights(self) -> bool:
        """Whether the user set `train.start=random`."""
        return self.config.train.start.name == "random"

    def choose_initializer(self, default: str) -> str:
        """Return the name of the initializer that the user chose, or `default` for `train.start=auto`."""
        name = self.config.train.start.name
        return default if name == "auto" else name

    def choose_objective(self, default: str) -> str:
        """Return the name of the objective that the user chose, or `default` for `loss=debiased`."""
        name = self.config.loss.name
        return default if name == "debiased" else name


class Budget(NamedTuple):
    """The defaults of `train.batch`, `train.steps`, `train.rate` and `loss.block`."""

    batch_size: int
    step_count: int
    learning_rate: float
    max_transport_size: int = 512


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train a model, wherever the user's settings leave a choice open.

    Attributes:
        budget: The batch size, step count and learning rate.
        initializer: The default of `train.start`.
        initializer_options: Defaults for the initializer's options. Those that it does not take are ignored.
        objective: The objective that `loss=debiased` stands for.
        schedule: The default of `train.schedule`.
        optimizer: The default of `train.optimiser`.
        anneals_from_random_weights: Whether the entropic regularization starts high if the weights start at random.
        preserves_variance: Whether the model can have the data's variance even without Gaussian noise, so that the
            final calibration suits it.
    """

    budget: Budget
    initializer: str = "random"
    initializer_options: dict[str, Any] = field(default_factory=dict)
    objective: str = "batches"
    schedule: str = "settling"
    optimizer: str = "adam"
    anneals_from_random_weights: bool = True
    preserves_variance: bool = False


class Architecture:
    """A kind of model or layer: its options, the block that they build, and how to train it.

    A subclass writes `build`. Its options are the keyword-only arguments of its constructor, and their annotations
    validate users' values, so a keyword-only dataclass is the shortest form. Every other method has a default.

    >>> from ifsgen.systems import ResNet
    >>> @dataclass(kw_only=True)
    ... class DampedResNet(Architecture):
    ...     hidden: int
    ...     @classmethod
    ...     def get_default_options(cls, context):
    ...         return {"hidden": 8 * context.statistics.dim}
    ...     def build(self, dim):
    ...         return ResNet(dim, self.hidden, skip=0.5)
    >>> DampedResNet(hidden=16).build(2).dim
    2

    Attributes:
        is_layer: False for an architecture that only lists other layers, and has no block of its own.
        injects_noise: Whether the layer replaces most of the state by noise.
        is_independent_mixture: Whether the layer is a mixture of MLP or affine experts whose gate ignores the state.
        supports_labels: Whether, as the last layer after noise, each of its mixture components can serve one label.
        splits_into_tokens: Whether the layer cuts its state into tokens. Its defaults then follow from one data
            point, even where a state holds several.
    """

    is_layer: ClassVar[bool] = True
    injects_noise: ClassVar[bool] = False
    is_independent_mixture: ClassVar[bool] = False
    supports_labels: ClassVar[bool] = False
    splits_into_tokens: ClassVar[bool] = False

    @classmethod
    def get_default_layers(cls, name: str) -> list[str] | None:
        """Return the names of the layers that `model=name` stands for, or None for the block alone.

        Args:
            name: The name under which this architecture is registered, so that it can list itself.
        """
        return None

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        """Return the defaults of the options that depend on the data or on the other layers."""
        return {}

    @classmethod
    def get_recipe(cls, context: ModelContext, block: Block) -> Recipe:
        """Return the training defaults of a model whose last layer has this architecture.

        Args:
            context: The data and the settings.
            block: The whole model as built, before its initializer has run.
        """
        learning_rate = 0.01 if context.is_low_dimensional else 0.003
        return Recipe(budget=Budget(batch_size=512, step_count=2000, learning_rate=learning_rate))

    def build(self, dim: int) -> Block:
        """Build the block for states of `dim` numbers. Weights are drawn from torch's default generator."""
        raise NotImplementedError

    @property
    def points_per_state(self) -> int | None:
        """The number of data points that the layer needs side by side in a state, or None if any state suits it."""
        return None

    @property
    def adds_gaussian_noise(self) -> bool:
        """Whether the layer's noise is Gaussian, which certifies the whole model once its outputs lie in a ball."""
        return False

    @property
    def component_count(self) -> int | None:
        """The number of mixture components that the layer draws among, if it is a mixture."""
        return None
