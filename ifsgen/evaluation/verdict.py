"""The lines of the verdict, which summarizes an assessment in words.

Each sentence says what is measured, in which space or units, and whether it is proved, a confidence bound or an
estimate. "Certified" is reserved for proofs, each confidence bound states its own level, and bounds are rounded
outwards.
"""

from typing import Any

from ifsgen.evaluation.bounds.model_error import Bound
from ifsgen.evaluation.metrics.error_attribution import ErrorAttribution
from ifsgen.evaluation.metrics.quality import MAX_COPY_QUERIES, Quality
from ifsgen.evaluation.metrics.recursion import Recursion
from ifsgen.evaluation.metrics.tables import TableScores
from ifsgen.evaluation.rounding import format_contraction_constant, format_lower_bound, format_upper_bound
from ifsgen.systems.certificate import WASSERSTEIN, Certificate
from ifsgen.systems.dynamics import Dynamics

# The smallest difference in precision, recall or AUC, beyond sampling noise, that the verdict mentions.
MIN_SCORE_DIFFERENCE = 0.05
# Above this AUC, a table's samples are easily told from real rows.
MAX_ACCEPTABLE_AUC = 0.7
# With this much sampling noise, an AUC near 0.5 is no evidence that the samples are good.
MAX_AUC_NOISE = 0.1
# A column's error is significant if its estimate exceeds the margin of its bound by this factor.
MIN_COLUMN_ERROR_RATIO = 1.5
# The fraction of independent held-out rows that may look like duplicates of training rows by chance.
MAX_CHANCE_DUPLICATE_FRACTION = 0.03
# The sampling noise of a fraction of near copies, in standard errors.
COPY_STANDARD_ERRORS = 3

DIVERGENCE = "The chains diverge: there is no attractor, and there are no samples to evaluate."


def describe_sample_quality(
    quality: Quality, bound: Bound, attribution: ErrorAttribution | None, frechet: dict[str, Any] | None
) -> str:
    """Say how good the samples of an image or point model are, and where their largest error lies."""
    assert bound.kernel is not None
    defects = _list_sample_defects(quality, bound)
    if quality.collapsed:
        summary = "The model has collapsed: its samples cover little of the data."
    elif defects:
        summary = f"The samples fall short of real data: {', and '.join(defects)}."
    else:
        summary = "The samples score like real data."

    sentences = [
        summary,
        f"In the latent space, their estimated precision is {quality.samples.precision:.2f} and their recall is "
        f"{quality.samples.recall:.2f}; real data scores {quality.data.precision:.2f} and {quality.data.recall:.2f}.",
    ]

    worst_column = _describe_worst_column(bound)
    if attribution:
        sentences.append(_describe_error_attribution(attribution))
    elif worst_column:
        sentences.append(worst_column)
    elif not (quality.collapsed or defects):
        is_detectable = bound.kernel.estimate > bound.kernel.floor or bound.lower
        outcome = "still detects a difference" if is_detectable else "detects no difference"
        sentences.append(f"A test on the latents of {bound.rows:,} held-out rows {outcome}.")

    if frechet:
        sentences.append(
            f"The Fréchet distance on {frechet['features']} features is an estimated {frechet['samples']:.4g}, "
            f"from {frechet['images']:,} images."
        )
    return " ".join(sentences)


def describe_table_quality(scores: TableScores, bound: Bound) -> str:
    """Say how well a classifier tells the samples of a table from real rows."""
    sampling_noise = scores.rows**-0.5  # About two standard errors of an AUC.
    worst_column = _describe_worst_column(bound)
    if scores.auc > MAX_ACCEPTABLE_AUC + sampling_noise:
        summary = "The samples fall short of real data."
    elif scores.auc > 0.5 + MIN_SCORE_DIFFERENCE + sampling_noise or worst_column:
        summary = "The samples can be told from real data."
    elif sampling_noise < MAX_AUC_NOISE:
        summary = "The samples score like real data."
    else:
        summary = "There are too few rows to judge the samples."

    sentences = [
        summary,
        f"A classifier separates decoded samples from {scores.rows:,} held-out rows with an estimated AUC of "
        f"{scores.auc:.2f}, where 0.5 is chance.",
        f"With Gaussian latents in place of the IFS, the AUC is {scores.space_alone:.2f}.",
    ]
    if worst_column:
        sentences.append(worst_column)
    return " ".join(sentences)


def describe_copying(quality: Quality, table: TableScores | None) -> str:
    """Say whether samples copy training rows, and warn if the held-out rows duplicate them."""
    query_count = min(quality.points, MAX_COPY_QUERIES)

    def compute_sampling_noise(fraction: float) -> float:
        return COPY_STANDARD_ERRORS * (fraction * (1 - fraction) / query_count) ** 0.5

    if table:
        sample_fraction = table.copies
        held_out_fraction = table.held_out_copies
        space = "after decoding"
    else:
        sample_fraction = quality.samples.copies
        held_out_fraction = quality.data.copies
        space = "in the latent space"

    difference_noise = 2**0.5 * compute_sampling_noise((sample_fraction + held_out_fraction) / 2)
    is_copying = sample_fraction - held_out_fraction > difference_noise
    summary = "The model copies its training data" if is_copying else "There is no sign of copying"
    sentences = [
        f"{summary}: {space}, an estimated {sample_fraction:.0%} of the samples are near copies of a training row, "
        f"compared with {held_out_fraction:.0%} of the held-out rows."
    ]

    if quality.held_out_near > MAX_CHANCE_DUPLICATE_FRACTION + compute_sampling_noise(MAX_CHANCE_DUPLICATE_FRACTION):
        duplicate_fraction = quality.held_out_near + quality.held_out_equal
        sentences.append(
            f"Warning: {duplicate_fraction:.0%} of the held-out rows nearly duplicate a training row, "
            "so the scores and bounds are optimistic."
        )
    elif quality.held_out_equal > MAX_CHANCE_DUPLICATE_FRACTION:
        sentences.append(
            f"Warning: {quality.held_out_equal:.0%} of the held-out rows equal a training row, "
            "so the scores and bounds are optimistic unless the data is discrete."
        )
    return " ".join(sentences)


def describe_certificate(certificate: Bound | Certificate) -> str:
    """Say what is proved about contraction, or why nothing is."""
    if certificate.constant is None:
        return f"Uncertified: no attractor is proved to exist, because {certificate.reason}."

    if certificate.metric == WASSERSTEIN:
        metric = f"the Wasserstein distance (W{certificate.order}) under the whitened latent norm"
    else:
        metric = f"the {certificate.metric} distance"
    return (
        "Certified: the model has a unique attractor. Its contraction constant is proved to be at most "
        f"{format_contraction_constant(certificate.constant)}, in {metric}."
    )


def describe_convergence(
    bound: Bound, dynamics: Dynamics | None, recursion: Recursion | None, burn_in: int | None
) -> str:
    """Describe the certificate, what simulated chains suggest if there is none, and a low autocorrelation."""
    sentences = [describe_certificate(bound)]
    if not bound.certified:
        if dynamics and dynamics.status != "diverged":
            convergence = "converge" if dynamics.status == "settled" else "do not converge"
            dependence = "forget" if dynamics.forgets else "remember"
            sentences.append(
                f"Simulated chains {convergence} in distribution, and {dependence} where they started (an estimate)."
            )
        if bound.subject:
            sentences.append(f"The bounds apply to samples after {burn_in} steps, not to an attractor.")

    if recursion and recursion.nearly_memoryless:
        assert recursion.autocorrelation is not None
        sentences.append(
            "The model is nearly memoryless: the largest estimated autocorrelation of its latent state is "
            f"{max(recursion.autocorrelation):.2f}, and one step from noise scores about as well as many."
        )
    return " ".join(sentences)


def describe_kernel_bounds(bound: Bound, space: str) -> str:
    """State the two upper bounds on the kernel distance in `space`, and compare with the Gaussian baseline."""
    kernel = bound.kernel
    assert kernel is not None
    confidence = _format_confidence(bound)

    gaussian = f"{kernel.gaussian:.3g}, the estimated distance of a Gaussian fitted to the data"
    if kernel.informative:
        comparison = f"The asymptotic bound is informative: it is below {gaussian}."
    elif kernel.gaussian > kernel.floor:
        comparison = f"The bounds are not informative: even the asymptotic one is not below {gaussian}."
    else:
        comparison = (
            f"The bounds are not informative: {kernel.rows:,} held-out rows cannot distinguish the data's latents "
            "from a Gaussian."
        )

    if bound.is_remainder_approximate:
        larger_bound_level = f"approximately {confidence} for any number of rows"
    else:
        larger_bound_level = f"finite-sample {confidence}"
    return (
        f"The kernel distance (MMD, unitless) from the data distribution, measured in {space}, is at most "
        f"{format_upper_bound(kernel.bound)} with asymptotic {confidence}, and at most "
        f"{format_upper_bound(kernel.finite_sample)} with {larger_bound_level}. {comparison}"
    )


def describe_wasserstein_bounds(bound: Bound, unit_description: str, unit_length: float, *, is_table: bool) -> str:
    """State the bounds on the Wasserstein distance and on the columns.

    Args:
        bound: The bounds, in latent units.
        unit_description: The phrase that names the reported units, such as "in the data's units".
        unit_length: The length of one latent unit in the reported units.
        is_table: Whether the data may have categorical columns.
    """
    assert bound.best is not None
    confidence = _format_confidence(bound)
    sentences = [
        f"The Wasserstein distance (W{bound.order}) from the data distribution, measured {unit_description}, is at "
        f"most {format_upper_bound(bound.best * unit_length)} with approximately {confidence}, "
        "if tails beyond the data are clipped."
    ]

    if bound.informative:
        sentences.append(
            "This bound is informative: a Gaussian fitted to the data has a distance of at least "
            f"{format_lower_bound(bound.gaussian_lower * unit_length)} with {confidence}."
        )
    else:
        sentences.append(
            "This bound is not informative: a Gaussian fitted to the data might satisfy it too, and even two batches "
            f"of real data are an estimated {bound.floor * unit_length:.3g} apart."
        )

    if bound.lower:
        lower_bound_level = f"approximately {confidence}" if bound.is_remainder_approximate else confidence
        sentences.append(
            f"Measured in the same way, the model's W{bound.order} is at least "
            f"{format_lower_bound(bound.lower * unit_length)} with {lower_bound_level}."
        )

    if bound.columns:
        max_error = format_upper_bound(max(column.bound for column in bound.columns.values()), 2)
        metric = "Kolmogorov distance (total variation for categories)" if is_table else "Kolmogorov distance"
        sentences.append(f"The {metric} of every decoded column is at most {max_error} with {confidence}.")
    return " ".join(sentences)


def _list_sample_defects(quality: Quality, bound: Bound) -> list[str]:
    """List a clause for each way in which the samples score significantly worse than real data."""
    kernel = bound.kernel
    assert kernel is not None
    tolerance = MIN_SCORE_DIFFERENCE + quality.points**-0.5

    defects = []
    if quality.samples.precision < quality.data.precision - tolerance:
        defects.append("some lie far from the data")
    if quality.samples.recall < quality.data.recall - tolerance:
        defects.append("they miss part of the data")
    if not defects and kernel.estimate > max(kernel.floor, kernel.gaussian):
        defects.append("a Gaussian fitted to the data has a smaller kernel distance")
    return defects


def _describe_error_attribution(attribution: ErrorAttribution) -> str:
    if attribution.stage:
        summary = f"The {attribution.stage} is the larger source of error"
    else:
        summary = "Neither stage is clearly the larger source of error"
    return (
        f"{summary}: on image features, the estimated kernel distance is {attribution.autoencoder:.2f} for the "
        f"autoencoder and {attribution.ifs:.2f} for the IFS."
    )


def _describe_worst_column(bound: Bound) -> str | None:
    """Name the column with the largest error, unless sampling noise could explain that error."""
    if not bound.columns:
        return None
    name, column = max(bound.columns.items(), key=lambda item: item[1].estimate)
    margin = column.bound - column.estimate
    if column.estimate <= MIN_COLUMN_ERROR_RATIO * margin:
        return None
    return f"Column {name!r} has the largest error."


def _format_confidence(bound: Bound) -> str:
    return f"{100 * bound.confidence:g}% confidence"
