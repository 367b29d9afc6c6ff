"""The trapezoidal learning-rate schedule, which is the default of every training stage."""

DEFAULT_WARMUP_STEPS = 20
DEFAULT_DECAY_FRACTION = 0.7


def compute_trapezoid_factor(
    step: int, progress: float, warmup_steps: int = DEFAULT_WARMUP_STEPS, decay_fraction: float = DEFAULT_DECAY_FRACTION
) -> float:
    """Return the learning-rate factor `min((step + 1) / warmup_steps, (1 − progress) / decay_fraction, 1)`.

    Args:
        step: The index of the step, from 0.
        progress: The fraction of the training budget that is used.
        warmup_steps: The number of steps over which the factor rises linearly to 1.
        decay_fraction: The final fraction of the budget, over which the factor falls linearly to 0.

    >>> compute_trapezoid_factor(step=99, progress=0.75, warmup_steps=10, decay_fraction=0.5)
    0.5
    """
    return min((step + 1) / warmup_steps, (1 - progress) / decay_fraction, 1)
