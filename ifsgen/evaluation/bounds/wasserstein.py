"""Upper bounds on the Wasserstein distance, with every term bounded from above by exact transport between batches.

Let `μ` be the data distribution, `μ_n` the training set, `μ_θ` the attractor, `ν` the initial noise, `T*` one step of
the system, and `c < 1` a certified contraction constant in the Wasserstein distance. Then:

    paper (k = 1) and k-step:   W(μ, μ_θ) ≤ W(μ, μ_n) + W(μ_n, T*ᵏμ_n) / (1 − cᵏ)
    held-out:                   W(μ, μ_θ) ≤ W(μ, T*ᵏμ) / (1 − cᵏ)
    direct:                     W(μ, μ_θ) ≤ W(μ, T*ᵗν) + W(T*ᵗν, μ_θ)

`W(μ, μ_n)` is the *statistical* term, `W(·, T*ᵏ·)` a *collage* term, and `W(μ, T*ᵗν)` the *measured* term. `W_q^q` is
jointly convex, so its mean over pairs of batches is at least its value between their distributions.

No finite sample bounds the transport cost of tails that it does not contain. The bounds are therefore on the two
distributions projected onto the *outer* ball, which contains all the data. Batches can still miss a rare, far point in
that ball. So the terms are computed on the *inner* ball, which contains the held-out batches, and a *tail allowance* is
added for the cost of moving each distribution from the outer ball to the inner one.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ifsgen.evaluation.bounds.confidence import compute_chernoff_bound, compute_student_bound
from ifsgen.systems import Block, Certificate
from ifsgen.systems.certificate import WASSERSTEIN
from ifsgen.systems.norms import project_onto_ball
from ifsgen.systems.sampling import advance_chains
from ifsgen.transport import compute_exact_cost

# k doubles until cᵏ is at most this, after which the bound barely changes.
TARGET_CONTRACTION = 0.05
MAX_K = 4096
# The Gaussian baseline is an estimate with no margin, so a few batches suffice.
GAUSSIAN_BATCH_COUNT = 2
# With more training rows than this many batches, repeats within a batch are rare, and a permutation is not worth it.
MAX_PERMUTED_BATCHES = 100
MAX_SOLVER_THREADS = 8
WEISZFELD_STEPS = 100


@dataclass(frozen=True)
class Term:
    """One Wasserstein distance of order `q`, computed from pairs of batches.

    Attributes:
        estimate: The `q`-th root of the mean of `blocks`.
        upper: The `q`-th root of an upper confidence bound on that mean.
        blocks: The value of `W_q^q` for each pair of batches.
    """

    estimate: float
    upper: float
    blocks: list[float]


class StateSets(NamedTuple):
    """Sets of independent states in random order, each of shape `(count, dim)`.

    `samples` come from the model, and are None if its chains diverge. `gaussian` comes from the baseline.
    """

    train: Tensor
    held_out: Tensor
    gaussian: Tensor
    samples: Tensor | None


class TransportTerms(NamedTuple):
    """The terms of the upper bounds, which the module's docstring defines.

    Attributes:
        by_k: For each `k`, the k-step and held-out bounds and their collage terms, as stored in `bound.json`. It is
            empty without a contraction constant in the Wasserstein distance.
        measured: From the samples to held-out data, or None without samples.
        statistical: From training data to held-out data.
        gaussian_estimate: The estimated distance from the Gaussian baseline to held-out data.
        tail_allowance: The total tail allowance. The bounds in `by_k` include it.
        radius: The radius of the outer ball.
    """

    by_k: list[dict[str, Any]]
    measured: Term | None
    statistical: Term
    gaussian_estimate: float
    tail_allowance: float
    radius: float


def compute_transport_terms(
    block: Block,
    certificate: Certificate,
    states: StateSets,
    batch_size: int,
    batch_count: int,
    alpha: float,
    generator: torch.Generator,
) -> TransportTerms:
    """Compute every term from `batch_count` pairs of batches of `batch_size` states.

    The confidence bounds of all terms hold simultaneously, with a probability of approximately `1 − alpha`.
    """
    order = certificate.order
    k_values = _list_k_values(certificate)
    # A union bound over two tail allowances, the statistical and measured terms, and two collage terms for each k.
    term_alpha = alpha / (4 + 2 * len(k_values))

    held_out = states.held_out[: batch_size * batch_count]
    data_norms = torch.cat([states.train.norm(dim=1), states.held_out.norm(dim=1)])
    inner_radius = float(data_norms[len(states.train) :][: len(held_out)].max())
    outer_radius = float(data_norms.max())
    train = _sample_training_batches(states.train, batch_size, batch_count, generator)
    train = project_onto_ball(train, inner_radius or None)

    gaussian_count = batch_size * GAUSSIAN_BATCH_COUNT
    pairs = {
        "statistical": (held_out, train),
        "gaussian": (held_out[:gaussian_count], states.gaussian[:gaussian_count]),
    }
    tail_allowance = _bound_tail_cost(data_norms, inner_radius, outer_radius, order, term_alpha)
    if states.samples is not None:
        pairs["measured"] = (held_out, states.samples[: len(held_out)])
        tail_allowance += _bound_tail_cost(states.samples.norm(dim=1), inner_radius, outer_radius, order, term_alpha)

    # Each batch is paired with its own image after k steps. Convexity allows any coupling of the two batches, and this
    # one is tighter for small k.
    for name, initial_states in [("train", train), ("held_out", held_out)]:
        current_states = initial_states
        previous_k = 0
        for k in k_values:
            current_states = advance_chains(block, current_states, k - previous_k, generator)
            pairs[f"{name}_{k}"] = (initial_states, current_states)
            previous_k = k

    terms = _solve_terms(pairs, batch_size, order, term_alpha)

    by_k = []
    for k in k_values:
        assert certificate.constant is not None
        denominator = 1 - certificate.constant**k
        collage = terms[f"train_{k}"]
        held_out_collage = terms[f"held_out_{k}"]
        by_k.append(
            {
                "k": k,
                "k_step": tail_allowance + terms["statistical"].upper + collage.upper / denominator,
                "held_out": tail_allowance + held_out_collage.upper / denominator,
                "collage": asdict(collage),
                "held_out_collage": asdict(held_out_collage),
            }
        )
    return TransportTerms(
        by_k, terms.get("measured"), terms["statistical"], terms["gaussian"].estimate, tail_allowance, outer_radius
    )


def compute_one_point_error(points: np.ndarray, order: int) -> float:
    """Return `min_m (E‖X − m‖^q)^(1/q)`, the distance `W_q` from `points` to the best single point.

    The minimizer is the mean for `order=2`, and the geometric median for `order=1`.
    """
    center = points.mean(0)
    if order == 1:
        for _ in range(WEISZFELD_STEPS):
            weights = 1 / np.maximum(np.linalg.norm(points - center, axis=1), 1e-12)
            center = weights @ points / weights.sum()
    return float(np.mean(np.linalg.norm(points - center, axis=1) ** order) ** (1 / order))


def _list_k_values(certificate: Certificate) -> list[int]:
    """List the step counts `k = 1, 2, 4, …` to try. There are none without a Wasserstein contraction constant."""
    if certificate.constant is None or certificate.metric != WASSERSTEIN:
        return []
    k_values = [1]
    while certificate.constant ** k_values[-1] > TARGET_CONTRACTION and k_values[-1] < MAX_K:
        k_values.append(2 * k_values[-1])
    return k_values


def _sample_training_batches(train: Tensor, batch_size: int, batch_count: int, generator: torch.Generator) -> Tensor:
    """Return the concatenation of batches that are independent of each other, given the training set."""
    device = generator.device
    if batch_size <= len(train) <= MAX_PERMUTED_BATCHES * batch_size:
        permutations = (torch.randperm(len(train), generator=generator, device=device) for _ in range(batch_count))
        indices = torch.cat([permutation[:batch_size] for permutation in permutations])
    else:
        indices = torch.randint(len(train), (batch_size * batch_count,), generator=generator, device=device)
    return train[indices]


def _bound_tail_cost(norms: Tensor, inner_radius: float, outer_radius: float, order: int, alpha: float) -> float:
    """Bound the distance between a distribution's projections onto the two balls, from the `norms` of its samples."""
    costs = (norms.double().clamp(inner_radius, outer_radius) - inner_radius) ** order
    max_cost = (outer_radius - inner_radius) ** order
    return compute_chernoff_bound(float(costs.mean()), max_cost, len(costs), alpha) ** (1 / order)


def _solve_terms(pairs: dict[str, tuple[Tensor, Tensor]], batch_size: int, order: int, alpha: float) -> dict[str, Term]:
    """Split each pair of state sets into batches, and solve exact transport between corresponding batches."""

    def split_batches(states: Tensor) -> np.ndarray:
        return states.cpu().double().numpy().reshape(-1, batch_size, states.shape[1])

    def solve_batch(source: np.ndarray, target: np.ndarray) -> float:
        return compute_exact_cost(source, target, order)

    # The solver releases the GIL, so threads run in parallel.
    with ThreadPoolExecutor(min(MAX_SOLVER_THREADS, torch.get_num_threads())) as pool:
        pending_costs = {
            name: pool.map(solve_batch, split_batches(source), split_batches(target))
            for name, (source, target) in pairs.items()
        }
        return {name: _summarize_costs(list(costs), order, alpha) for name, costs in pending_costs.items()}


def _summarize_costs(costs: list[float], order: int, alpha: float) -> Term:
    return Term(
        estimate=float(np.mean(costs) ** (1 / order)),
        upper=compute_student_bound(costs, alpha) ** (1 / order),
        blocks=costs,
    )
