"""Independent random generators, all derived from the seed of a run."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """Derive a 32-bit seed that is independent for each `purpose` and each tuple of `counters`.

    The seed of a training step depends only on the step's index, so a checkpoint needs no generator state.

    Args:
        seed: The seed of the run.
        purpose: A label, such as `"sample"`. It is hashed into the result, so renaming it changes the random numbers.
        counters: Further indices, such as the step and the rank.
    """
    seed_sequence = np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), *counters])
    return int(seed_sequence.generate_state(1)[0])


def create_generator(seed: int, purpose: str, *counters: int, device: torch.device | str = "cpu") -> torch.Generator:
    """Create a generator on `device` that is seeded with `derive_seed(seed, purpose, *counters)`."""
    return torch.Generator(device).manual_seed(derive_seed(seed, purpose, *counters))


@contextmanager
def seed_default_generator(seed: int, purpose: str) -> Iterator[None]:
    """Seed torch's default CPU generator inside the `with` block, and restore its state on exit.

    Use this around code that accepts no generator, such as the constructors of `nn.Module`s.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, purpose))
        yield
