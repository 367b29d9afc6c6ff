"""`Sampler`: a trained system together with its latent space."""

import operator
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ifsgen.config import MAX_SEED, Config, validate_range
from ifsgen.errors import IfsgenError
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.runtime.seeding import create_generator
from ifsgen.runtime.storage import compute_checksum
from ifsgen.sampling.conditions import Condition
from ifsgen.systems import Block, Certificate, sampling
from ifsgen.systems.contexts import Contexts
from ifsgen.systems.dynamics import Dynamics, estimate_dynamics

MAX_SAMPLE_COUNT = 10**10
MIN_TOLERANCE = 1e-12
UNCONVERGED_WARNING = "the chains had not converged"

type Given = Mapping[Any, Any] | None


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or a random seed from the operating system if it is `None`."""
    return secrets.randbits(32) if seed is None else seed


class WeightCache:
    """Caches results that depend on the weights of a system, and discards them when the weights change.

    Users may modify a model's system in place, and a stale certificate would be a false one.
    """

    def __init__(self) -> None:
        self._checksum: str | None = None
        self._results: dict[str, Any] = {}

    def get_or_compute[T](self, system: Block, key: str, compute: Callable[[], T]) -> T:
        """Return the result stored under `key` for the present weights of `system`, computing it if necessary."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in system.state_dict().items()}
        scalar_attributes = [
            value
            for module in system.modules()
            for value in vars(module).values()
            if isinstance(value, float | int | None)
        ]
        checksum = compute_checksum(tensors, repr(scalar_attributes))
        if checksum != self._checksum:
            self._checksum = checksum
            self._results = {}

        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]


@dataclass(frozen=True, repr=False, eq=False)
class Sampler:
    """Runs the chains of a trained system, and decodes their states to arrays.

    Attributes:
        system: The IFS, which acts on whitened latents.
        data: The latent space, with the encoded training and held-out rows.
        config: The resolved settings of the run.
        device: The device of `system`.
        has_columns: Whether a row consists of columns, which `given=` can then name.
        cache: Holds the certificate, the dynamics and the bounds.
    """

    system: Block
    data: EncodedDataset
    config: Config
    device: torch.device
    has_columns: bool = False
    cache: WeightCache = field(default_factory=WeightCache)

    @property
    def contexts(self) -> Contexts:
        """The conversion between latents and the states of `system`, which may each hold several latents."""
        return Contexts(self.data.space.dim, self.system.dim)

    @property
    def certificate(self) -> Certificate:
        """The proved contraction constant, or the reason why there is none."""
        return self.cache.get_or_compute(self.system, "certificate", self.system.certificate)

    @property
    def dynamics(self) -> Dynamics:
        """Estimates from pilot chains: whether they converge and forget their initial state, and how fast."""

        def run_pilot_chains() -> Dynamics:
            return estimate_dynamics(self.system, self.create_generator("dynamics"), self.contexts)

        return self.cache.get_or_compute(self.system, "dynamics", run_pilot_chains)

    @property
    def is_divergent(self) -> bool:
        """Whether the pilot chains diverged, in which case the model has no samples."""
        return not self.certificate.certified and self.dynamics.status == "diverged"

    @property
    def can_plot_rows(self) -> bool:
        """Whether plots may show single rows of the data. A plot never causes the source to be read."""
        return self.data.has_rows and (self.config.data.store or self.config.report.show_data)

    def create_generator(self, label: str, seed: int | None = None) -> torch.Generator:
        """Create a generator on `device`, seeded from `label` and `seed`. The default seed is that of the run."""
        validate_range("seed", seed, 0, MAX_SEED)
        return create_generator(self.config.seed if seed is None else seed, label, device=self.device)

    def compute_burn_in(self, tolerance: float | None = None, steps: int | None = None) -> int:
        """Compute the number of steps that a chain takes before its state is a sample. See `Model.burn_in`."""
        validate_range("steps", steps, 1, sampling.MAX_BURN_IN)
        if steps is not None:
            if tolerance is not None:
                raise IfsgenError("steps and tolerance both set the burn-in; give only one of them.")
            return steps

        validate_range("tolerance", tolerance, MIN_TOLERANCE, 1)
        certificate = self.certificate
        if certificate.certified:
            tolerance = tolerance or sampling.get_default_tolerance(self.system)
            return sampling.compute_burn_in(self.system, certificate, tolerance, self.create_generator("burn-in"))
        if tolerance is not None:
            raise IfsgenError("tolerance requires a certificate, and this model has none; give steps instead.")

        dynamics = self.dynamics
        if dynamics.status == "diverged":
            raise IfsgenError(
                "the chains diverge, so there are no samples; train a certifiable model, or lower contraction.target."
            )
        if dynamics.status != "settled":
            warnings.warn(f"{UNCONVERGED_WARNING} after {dynamics.steps} steps; set steps higher.", stacklevel=3)
        return dynamics.steps

    def iter_latent_chunks(
        self, n: int, seed: int | None = None, *, given: Given = None, **burn_in: Any
    ) -> Iterator[Tensor]:
        """Yield `n` latent samples in chunks of shape `(chunk_size, dim)`. The arguments are those of `Model.sample`.

        If a state holds several points, they are consecutive rows.
        """
        if not hasattr(n, "__index__"):
            raise IfsgenError(f"n is {n!r}; give an integer number of samples.")
        validate_range("n", operator.index(n), 1, MAX_SAMPLE_COUNT)
        generator = self.create_generator("sample", resolve_seed(seed))
        steps = self.compute_burn_in(**burn_in)
        contexts = self.contexts

        def iter_proposals(generator: torch.Generator, count: int, final_block: Block | None) -> Iterator[Tensor]:
            state_count = contexts.count_states(count)
            for states in sampling.iter_sample_chunks(
                self.system, state_count, steps, generator, contexts, final_block
            ):
                latents = contexts.to_points(states)[:count]
                yield latents
                count -= len(latents)

        if given is None or (isinstance(given, Mapping) and not given):
            yield from iter_proposals(generator, n, None)
        else:
            columns = self.data.space.get_schema().columns if self.has_columns else []
            iter_pilot_proposals = partial(iter_proposals, self.create_generator("pilot samples"))
            condition = Condition(given, self.data, columns, self.system, iter_pilot_proposals, self.config.data.store)
            yield from condition.iter_accepted_chunks(n, partial(iter_proposals, generator))

    def iter_array_chunks(self, n: int, seed: int | None = None, **options: Any) -> Iterator[np.ndarray]:
        """Yield the decoded chunks of `iter_latent_chunks`."""
        return map(self.decode, self.iter_latent_chunks(n, seed, **options))

    def sample_latents(self, n: int, seed: int | None = None, **options: Any) -> Tensor:
        """Draw `n` latent samples, as a tensor of shape `(n, dim)` on `device`."""
        return torch.cat(list(self.iter_latent_chunks(n, seed, **options)))

    def sample_array(self, n: int, seed: int | None = None, **options: Any) -> np.ndarray:
        """Draw `n` decoded samples, as an array of shape `(n, *row_shape)`."""
        return np.concatenate(list(self.iter_array_chunks(n, seed, **options)))

    def decode(self, latents: Any) -> np.ndarray:
        """Decode an array or a tensor of shape `(n, dim)` to an array of shape `(n, *row_shape)`."""
        if torch.is_tensor(latents):
            latents = latents.detach().cpu().numpy()
        return self.data.space.decode(np.asarray(latents))
