"""Bounds on a model's error. `docs/bounds.md` states what each one claims, and derives it.

Read in this order:

1. `model_error`: `compute_bounds`, which computes all confidence bounds from held-out data.
2. `confidence`: one-sided confidence bounds for a mean, on which all of those rest.
3. `samplers`: samples from the model and from the Gaussian baseline.
4. `kernel`: upper bounds on the kernel distance (MMD).
5. `wasserstein` and `witness`: upper and lower bounds on the Wasserstein distance.
6. `columns`: an upper bound for each column of a table.

`collage` is separate: it proves a bound on the Hausdorff distance between an attractor and an image.

Throughout, `alpha` is the significance level: a bound fails with probability at most `alpha`.
"""
