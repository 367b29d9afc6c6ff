"""All confidence bounds on a model's error, computed from held-out data.

`docs/bounds.md` states what each bound claims, and why it holds.
"""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ifsgen.config import ReportConfig
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.bounds import columns, kernel, wasserstein, witness
from ifsgen.evaluation.bounds.columns import ColumnBound, ColumnData
from ifsgen.evaluation.bounds.kernel import GaussianKernel
from ifsgen.evaluation.bounds.samplers import ChainSampler, GaussianBaseline, Remainder, bound_remainder
from ifsgen.evaluation.duplicates import find_independent_rows
from ifsgen.systems import Block, Certificate
from ifsgen.systems.contexts import Contexts

# The cost of exact transport grows faster than quadratically with the batch size.
DEFAULT_MAX_BATCH_SIZE = 1000
# With fewer batches, the Student-t margin grows quickly.
DEFAULT_MIN_BATCH_COUNT = 5
# With this many held-out rows, the kernel bound's floor is far below the error of any model.
MAX_KERNEL_ROWS = 4 * kernel.MAX_GROUP_SIZE
# The training rows that the Gaussian baseline is fitted to.
MAX_TRAINING_ROWS = 100_000
# Limits on rows times dimension, which reduce the two row counts above for wide latents.
MAX_KERNEL_ELEMENTS = 2**23
MAX_TRAINING_ELEMENTS = 2**26
# Samples are cheaper than held-out rows. Four for each row add a quarter to the kernel estimate's variance. With few
# rows, more are drawn, up to a total of `KERNEL_SAMPLE_BUDGET`.
MIN_SAMPLES_PER_ROW = 4
MAX_SAMPLES_PER_ROW = 8
KERNEL_SAMPLE_BUDGET = 4000
# The tail allowance shrinks with the number of sampled points, so at least this many are drawn.
MIN_SAMPLE_POINTS = 2000
MAX_ONE_POINT_STATES = 20_000
# Chains run until their distance from the attractor is this fraction of the kernel distance's sampling noise.
REMAINDER_NOISE_FRACTION = 0.01
# The fraction of each bound's significance level that is spent on that distance, where it is not proved.
REMAINDER_ALPHA_FRACTION = 0.01


@dataclass(frozen=True)
class KernelBound:
    """The kernel distance (MMD) from the data distribution. It is unitless, and lies between 0 and √2.

    Attributes:
        bound: An upper bound whose confidence level holds asymptotically.
        finite_sample: An upper bound whose confidence level holds for any number of rows. That level is approximate if
            `Bound.is_remainder_approximate`.
        estimate: The estimate for the model.
        floor: The value of `bound` for an estimate of 0.
        scale: The kernel's bandwidth, in latent units.
        gaussian: The estimate for a Gaussian fitted to the training data.
        training: The estimate for the training rows themselves.
        one_point: The estimate for a single point at the training mean.
        informative: Whether `bound` is below `gaussian`.
        rows: The number of held-out rows used.
    """

    bound: float
    finite_sample: float
    estimate: float
    floor: float
    scale: float
    gaussian: float
    training: float
    one_point: float
    informative: bool
    rows: int


@dataclass(frozen=True)
class Bound:
    """The bounds on a model's error. Wasserstein distances are `W_order`, in latent units.

    Each of these holds with probability `confidence` on its own: all Wasserstein upper bounds together; `lower`; each
    of the two kernel bounds; and all column bounds together. Fields that need samples are None if the chains diverge.

    Attributes:
        certified: Whether contraction is proved.
        constant: The proved contraction constant.
        order: The order of the Wasserstein distances.
        method: How the constant is proved.
        metric: The distance in which the system contracts.
        reason: Why there is no certificate.
        subject: Whose error is bounded: the "attractor", or without a certificate the "samples" after the burn-in.
        bounds: The upper bounds "paper", "k_step" and "held_out", which need a certificate.
        direct: The upper bound from samples.
        lower: The lower bound.
        measured: The estimated distance from samples to held-out data.
        floor: The same estimate for training data, which is the sampling error at this batch size.
        gaussian: The same estimate for a Gaussian fitted to the training data.
        gaussian_lower: A lower bound on that Gaussian's error.
        one_point: The error of the best model that is a single point.
        vacuous: Whether the best upper bound is at least `one_point`.
        informative: Whether the best upper bound is below `gaussian_lower`.
        radius: The radius of the ball that contains all the data. Upper bounds are on distributions projected onto it.
        beyond: An upper bound on the data distribution's mass outside that ball.
        kernel: The bounds on the kernel distance.
        columns: The bound for each column of the decoded samples, or None for images.
        confidence: The confidence level.
        rows: The number of held-out rows, counting duplicates once.
        block: The batch size of the Wasserstein terms.
        blocks: Their batch count.
        terms: The terms from which the Wasserstein upper bounds are summed.
    """

    certified: bool
    constant: float | None
    order: int
    method: str | None
    metric: str | None
    reason: str | None
    subject: str | None
    bounds: dict[str, float | None]
    direct: float | None
    lower: float | None
    measured: float | None
    floor: float
    gaussian: float
    gaussian_lower: float
    one_point: float
    vacuous: bool | None
    informative: bool | None
    radius: float
    beyond: float
    kernel: KernelBound | None
    columns: dict[str, ColumnBound] | None
    confidence: float
    rows: int
    block: int
    blocks: int
    terms: dict[str, Any] = field(default_factory=dict)

    @property
    def best(self) -> float | None:
        """The smallest upper bound on the Wasserstein distance."""
        return _select_best_bound(self.bounds, self.direct)

    @property
    def is_remainder_approximate(self) -> bool:
        """Whether the distance from the chains to the attractor is a Student-t bound, and not proved.

        The kernel bounds and `lower` include that distance, so their confidence level is then approximate too.
        """
        remainder = self.terms.get("remainder")
        return remainder is not None and not remainder["proved"]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as they are stored in `bound.json`."""
        return asdict(self)


class _SampleResults(NamedTuple):
    """The results that need samples from the model. The optional ones are None if its chains diverge.

    Attributes:
        alpha: The significance level that is left for each bound, after `remainder` has used its part.
        remainder: The distance from the sampled chains to the attractor, which is 0 without a certificate.
        states: The samples for the Wasserstein upper bounds.
        kernel_bound: The bounds on the kernel distance.
        lower_bound: The lower bound on the Wasserstein distance.
    """

    alpha: float
    remainder: Remainder
    states: Tensor | None = None
    kernel_bound: KernelBound | None = None
    lower_bound: float | None = None


def compute_batch_shape(state_count: int, config: ReportConfig) -> tuple[int, int]:
    """Return the size and the number of disjoint held-out batches for the Wasserstein upper bounds.

    Args:
        state_count: The number of held-out states.
        config: The report settings. `block` is the batch size, if set, and `blocks` limits the batch count.

    Raises:
        IfsgenError: If the states do not fill two batches.
    """
    min_batch_count = min(DEFAULT_MIN_BATCH_COUNT, config.blocks)
    batch_size = config.block or max(1, min(DEFAULT_MAX_BATCH_SIZE, state_count // min_batch_count))
    if state_count < 2 * batch_size:
        raise IfsgenError(
            f"the bounds need two held-out batches of {batch_size:,} states, but there are only {state_count:,} "
            "held-out states; increase data.held_out, or decrease report.block or model.tokens."
        )
    return batch_size, min(config.blocks, state_count // batch_size)


def compute_bounds(
    block: Block,
    train: Tensor,
    held_out: Tensor,
    steps: int | None,
    config: ReportConfig,
    generator: torch.Generator,
    column_data: ColumnData | None = None,
) -> Bound:
    """Bound the distance between the distribution of `block` and the data distribution.

    Args:
        block: The system.
        train: The training latents, of shape `(train_count, dim)`, on the generator's device.
        held_out: Latents that no stage of training has seen, of shape `(held_out_count, dim)`, on the same device.
        steps: The burn-in of the samples that users draw, or None if the chains diverge.
        config: The order, the confidence level and the batch shape.
        generator: The source of all randomness.
        column_data: The raw held-out rows, if each column should get a bound too.

    Raises:
        IfsgenError: If there are too few held-out rows.
    """
    certificate = block.certificate(config.order)
    contexts = Contexts(train.shape[1], block.dim)
    alpha = 1 - config.confidence

    is_independent = find_independent_rows(held_out, train)
    train = _shuffle_rows(train[find_independent_rows(train, held_out)], generator)
    held_out = _shuffle_rows(held_out[is_independent], generator)
    batch_size, batch_count = compute_batch_shape(len(held_out) // contexts.points_per_state, config)

    gaussian = GaussianBaseline(_limit_rows(train, MAX_TRAINING_ROWS, MAX_TRAINING_ELEMENTS), generator)
    gaussian_lower = _compute_state_lower_bound(train, held_out, gaussian, contexts, alpha)

    column_bounds = None
    sampled = _SampleResults(alpha, Remainder(0, 0.0, proved=True))
    if steps is not None:
        sampler = ChainSampler(block, contexts, steps, generator)
        if column_data is not None:
            column_bounds = _bound_columns(column_data, is_independent, sampler, alpha)
        sampled = _evaluate_samples(sampler, certificate, gaussian, train, held_out, batch_size * batch_count, alpha)

    gaussian_count = batch_size * wasserstein.GAUSSIAN_BATCH_COUNT
    states = wasserstein.StateSets(
        train=contexts.to_states(train),
        held_out=contexts.to_states(held_out),
        gaussian=gaussian.sample_point_sets(gaussian_count, contexts.points_per_state).flatten(1),
        samples=sampled.states,
    )
    terms = wasserstein.compute_transport_terms(
        block, certificate, states, batch_size, batch_count, sampled.alpha, generator
    )
    measured = terms.measured
    direct = None if measured is None else terms.tail_allowance + measured.upper + sampled.remainder.distance
    collage_bounds = _select_collage_bounds(certificate, terms.by_k, direct)
    best = _select_best_bound(collage_bounds, direct)

    one_point_states = states.held_out[:MAX_ONE_POINT_STATES].cpu().double().numpy()
    one_point = wasserstein.compute_one_point_error(one_point_states, certificate.order)

    return Bound(
        **certificate.to_json(),
        subject=_get_subject(certificate, steps),
        bounds=collage_bounds,
        direct=direct,
        lower=sampled.lower_bound,
        measured=None if measured is None else measured.estimate,
        floor=terms.statistical.estimate,
        gaussian=terms.gaussian_estimate,
        gaussian_lower=gaussian_lower,
        one_point=one_point,
        vacuous=None if best is None else best >= one_point,
        informative=None if best is None else best < gaussian_lower,
        radius=terms.radius,
        beyond=1 - alpha ** (1 / len(states.held_out)),
        kernel=sampled.kernel_bound,
        columns=column_bounds,
        confidence=config.confidence,
        rows=len(held_out),
        block=batch_size,
        blocks=batch_count,
        terms={
            "statistical": asdict(terms.statistical),
            "measured": None if measured is None else asdict(measured),
            "tail": terms.tail_allowance,
            "remainder": sampled.remainder._asdict() if certificate.certified else None,
            "by_k": terms.by_k,
        },
    )


def _bound_columns(
    data: ColumnData, is_independent: Tensor, sampler: ChainSampler, alpha: float
) -> dict[str, ColumnBound]:
    """Compare decoded samples with the raw held-out rows for which `is_independent` is true."""
    rows = data.rows[is_independent[: len(data.rows)].cpu().numpy()]
    latents = sampler.sample_points(min(columns.MAX_SAMPLES, columns.SAMPLES_PER_ROW * len(rows)))
    return columns.compute_column_bounds(data.names, rows, data.decode(latents), alpha, data.categories)


def _evaluate_samples(
    sampler: ChainSampler,
    certificate: Certificate,
    gaussian: GaussianBaseline,
    train: Tensor,
    held_out: Tensor,
    state_count: int,
    alpha: float,
) -> _SampleResults:
    """Draw at least `state_count` states, and compute the kernel bounds and the Wasserstein lower bound.

    With a certificate, the bounds are on the attractor, so the chain length of `sampler` is replaced by one that makes
    the remainder negligible.
    """
    gaussian_kernel = GaussianKernel(train)
    kernel_rows = _limit_rows(held_out, MAX_KERNEL_ROWS, MAX_KERNEL_ELEMENTS)

    remainder = Remainder(sampler.steps, 0.0, proved=True)
    if certificate.certified:
        tolerance = REMAINDER_NOISE_FRACTION * gaussian_kernel.scale / len(kernel_rows) ** 0.5
        remainder_alpha = REMAINDER_ALPHA_FRACTION * alpha
        remainder = bound_remainder(sampler.block, certificate, tolerance, remainder_alpha, sampler.generator)
        sampler = sampler._replace(steps=remainder.steps)
    if not remainder.proved:
        alpha *= 1 - REMAINDER_ALPHA_FRACTION

    states = sampler.sample_states(max(state_count, MIN_SAMPLE_POINTS // sampler.contexts.points_per_state))
    kernel_bound = _bound_kernel_distance(gaussian_kernel, sampler, gaussian, train, kernel_rows, remainder, alpha)
    lower_bound = _compute_state_lower_bound(train, held_out, sampler, sampler.contexts, alpha)
    return _SampleResults(alpha, remainder, states, kernel_bound, max(0.0, lower_bound - remainder.distance))


def _bound_kernel_distance(
    gaussian_kernel: GaussianKernel,
    sampler: ChainSampler,
    gaussian: GaussianBaseline,
    train: Tensor,
    held_out: Tensor,
    remainder: Remainder,
    alpha: float,
) -> KernelBound:
    """Bound the model's kernel distance, and estimate that of three baselines."""
    row_count = len(held_out)
    samples_per_row = max(MIN_SAMPLES_PER_ROW, min(MAX_SAMPLES_PER_ROW, KERNEL_SAMPLE_BUDGET // row_count))
    bounds = gaussian_kernel.compute_bounds(held_out, sampler.sample_point_sets(row_count, samples_per_row), alpha)
    # The feature map is Lipschitz with the constant 1 / scale, so MMD ≤ W / scale.
    remainder_mmd = remainder.distance / gaussian_kernel.scale

    # The Gaussian's estimate uses all the rows that the bound uses. With fewer, its noise alone could exceed the bound.
    mean_within = gaussian_kernel.compute_mean_within(held_out)
    to_gaussian = gaussian_kernel.estimate_distance_to_gaussian(held_out, gaussian.mean, gaussian.root, mean_within)
    to_mean = gaussian_kernel.estimate_distance_to_gaussian(held_out, gaussian.mean, gaussian.root[:0], mean_within)

    group = held_out[: kernel.MAX_GROUP_SIZE]
    mean_within_group = mean_within if len(group) == row_count else gaussian_kernel.compute_mean_within(group)
    to_training = gaussian_kernel.estimate_distance(group, train[: kernel.MAX_GROUP_SIZE], mean_within_group)

    return KernelBound(
        bound=bounds.asymptotic + remainder_mmd,
        finite_sample=bounds.finite_sample + remainder_mmd,
        estimate=bounds.estimate,
        floor=bounds.floor + remainder_mmd,
        scale=gaussian_kernel.scale,
        gaussian=to_gaussian,
        training=to_training,
        one_point=to_mean,
        informative=bounds.asymptotic + remainder_mmd < to_gaussian,
        rows=row_count,
    )


def _compute_state_lower_bound(
    train: Tensor, held_out: Tensor, sampler: ChainSampler | GaussianBaseline, contexts: Contexts, alpha: float
) -> float:
    """Return a lower bound on the Wasserstein distance between states, from a witness on single points."""
    point_bound = witness.compute_lower_bound(train, held_out, sampler.sample_points, alpha)
    # Two contexts of m points are at least √m times as far apart as their points are on average.
    return point_bound * contexts.points_per_state**0.5


def _select_collage_bounds(
    certificate: Certificate, by_k: list[dict[str, Any]], direct: float | None
) -> dict[str, float | None]:
    """Return `Bound.bounds`: the bound at k = 1, and the best k-step and held-out bounds over all k."""
    if not by_k:
        # A system that contracts only in total variation has no collage terms. Its held-out bound is the direct one.
        return {"paper": None, "k_step": None, "held_out": direct if certificate.certified else None}
    return {
        "paper": by_k[0]["k_step"],
        "k_step": min(row["k_step"] for row in by_k),
        "held_out": min(row["held_out"] for row in by_k),
    }


def _select_best_bound(collage_bounds: dict[str, float | None], direct: float | None) -> float | None:
    return min((bound for bound in [*collage_bounds.values(), direct] if bound is not None), default=None)


def _get_subject(certificate: Certificate, steps: int | None) -> str | None:
    if certificate.certified:
        return "attractor"
    return None if steps is None else "samples"


def _shuffle_rows(rows: Tensor, generator: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator, device=generator.device)]


def _limit_rows(rows: Tensor, max_rows: int, max_elements: int) -> Tensor:
    return rows[: min(max_rows, max_elements // rows.shape[1])]
