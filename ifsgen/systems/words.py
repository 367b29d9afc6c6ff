"""Faster sampling of affine blocks: one step of a *word*, a composition of maps, replaces several steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from ifsgen.systems.affine import AffineMaps
from ifsgen.systems.block import Block, Step
from ifsgen.systems.experts import MAX_GATHERED_WEIGHT_COUNT, MlpExperts, apply_gathered_affine_maps
from ifsgen.systems.moe import MixtureOfExperts
from ifsgen.systems.selectors import sample_uniform, select_categorical

# The table of words grows exponentially with their length. At this size it still fits in the CPU cache.
MAX_WORD_COUNT = 4096


class ComposedSteps(NamedTuple):
    """A `block` whose single step has the distribution of `step_count` steps of another block."""

    block: Block
    step_count: int


def extract_affine_maps(block: Block) -> AffineMaps | None:
    """Return the maps of `block` as float64 tensors if it is an independent affine system, and otherwise None."""
    if not (isinstance(block, MixtureOfExperts) and block.is_independent and block.radius is None):
        return None
    if not isinstance(block.experts, MlpExperts) or block.experts.hidden_dim:
        return None

    linear, offset = block.experts.compute_affine_maps()
    probabilities = block.gate.get_parameter("bias").detach().double().softmax(0)
    return AffineMaps(linear.detach().double(), offset.detach().double(), probabilities)


def compose_steps(block: Block, max_step_count: int) -> ComposedSteps:
    """Compose up to `max_step_count` steps of a low-dimensional affine `block` into one.

    Any other block is returned unchanged, with a step count of 1.
    """
    maps = extract_affine_maps(block) if block.dim**2 <= MAX_GATHERED_WEIGHT_COUNT else None
    if maps is None:
        return ComposedSteps(block, 1)

    map_count = len(maps.offset)
    word_length = 1
    while word_length < max_step_count and map_count > 1 and map_count ** (word_length + 1) <= MAX_WORD_COUNT:
        word_length += 1
    return ComposedSteps(_WordBlock(maps.compose_words(word_length)), word_length)


class _WordBlock(Block):
    """A fixed table of affine maps, with the interface that sampling needs."""

    def __init__(self, words: AffineMaps) -> None:
        super().__init__(words.offset.shape[1])
        self.linear = words.linear.float()
        self.offset = words.offset.float()
        self.log_probs = words.probabilities.log()

    def noise(self, n: int, generator: torch.Generator) -> Tensor:
        return sample_uniform(generator, n)

    def step(self, x: Tensor, noise: Tensor) -> Step:
        word_indices, log_prob = select_categorical(self.log_probs, noise)
        return Step(apply_gathered_affine_maps(self.linear, self.offset, x, word_indices), word_indices, log_prob)
