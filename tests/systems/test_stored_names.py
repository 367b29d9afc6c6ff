"""Renamed attributes are saved and loaded under the keys of the run format."""

import copy

import torch

from ifsgen import systems


def make_wide_block():
    """Build a block that has renamed buffers inside a renamed submodule."""
    return systems.PrincipalSubspaceBlock(systems.NoiseInjection(2, 0, 0.5), 5, rank=1, span=3)


def test_state_dict_uses_the_stored_names_at_every_level():
    expected_keys = {"block.memory", "rest.means", "rest.maps", "rest.spreads", "rest.unevenness", "rest.radius"}
    assert make_wide_block().state_dict().keys() == expected_keys


def test_deep_copy_loads_the_stored_names_without_changing_the_original_or_the_argument():
    block = make_wide_block()
    copied_block = copy.deepcopy(block)
    state_dict = block.state_dict() | {"rest.spreads": torch.full((1, 3), 7.0)}

    copied_block.load_state_dict(state_dict)

    assert (copied_block.factor_model.noise_stds == 7).all()
    assert (block.factor_model.noise_stds == 1).all()
    assert state_dict.keys() == block.state_dict().keys()
