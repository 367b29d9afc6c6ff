"""The base class of blocks that sample one of several mixture components in each step."""

from typing import Any

from torch import Tensor

from ifsgen.systems.block import Block
from ifsgen.systems.certificate import NoBoundError


class MixtureBlock(Block):
    """A block whose output comes from one of `component_count` components, which each step samples.

    A component is an expert of a `MixtureOfExperts`, or an embedding, a mean and a scale of a `ResidualNetwork`.
    Training assigns one cluster of the data to each component.
    """

    @property
    def component_count(self) -> int:
        """The number of components."""
        raise NotImplementedError

    def get_component_indices(self, branch: Any) -> Tensor:
        """Extract from `Step.branch` the component that each chain sampled, of shape `(n,)`."""
        raise NotImplementedError

    def get_logits(self) -> Tensor | None:
        """Return the parameter or buffer that holds the components' logits, or None if they depend on the state."""
        raise NotImplementedError

    def compute_subset_constant(self, component_indices: Tensor, order: int) -> Tensor:
        """Compute `constant` for the step that samples only the components in `component_indices`.

        Raises:
            NoBoundError: If no bound can be proved.
        """
        raise NoBoundError(f"no Lipschitz bound is known for {type(self).__name__}")

    def transform_output(self, matrix: Tensor, shift: Tensor) -> bool:
        """Change the weights so that each output `y` becomes `y @ matrix + shift`.

        Args:
            matrix: Of shape `(dim, dim)`.
            shift: Of shape `(dim,)`.

        Returns:
            Whether the weights can represent the transformation. If they cannot, they are left unchanged.
        """
        return False


def count_components(block: Block) -> int:
    """Return the number of mixture components of `block`, which is 1 if it is not a mixture."""
    return block.component_count if isinstance(block, MixtureBlock) else 1


def get_component_logits(block: Block) -> Tensor | None:
    """Return the tensor that holds the logits of a mixture whose selector ignores the state, and otherwise None."""
    return block.get_logits() if isinstance(block, MixtureBlock) else None
