"""Affine blocks with given maps, whose constants and attractors are known in closed form."""

import torch

from ifsgen import systems


def make_affine_block(linear, offset, gate=None, radius=None):
    """Build the mixture of the maps `x → linear[k] @ x + offset[k]`, by default with equal probabilities.

    Args:
        linear: Of shape `(map_count, dim, dim)`.
        offset: Of shape `(map_count, dim)`.
        gate: The selector, if it is not uniform.
        radius: The radius of the ball that inputs are projected onto, if any.
    """
    offset = torch.as_tensor(offset)
    map_count, dim = offset.shape
    experts = systems.MlpExperts(dim, map_count, hidden_dim=0)
    experts.set_affine_maps(torch.as_tensor(linear), offset)
    return systems.MixtureOfExperts(dim, experts, gate, radius)
