"""How well `model=affine` recovers the maps of a fractal, from points or from an image.

`run.py --timings recovery counts pictures` runs these suites.
"""

from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

import ifsgen
from ifsgen.constructor import AffineSystem, resolve
from ifsgen.evaluation.check import check
from ifsgen.inverse import refine_maps
from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.constraints import ContractionConstraints
from ifsgen.inverse.points.model_selection import search_maps
from ifsgen.masks import compute_foreground_centers, dilate_mask

TRAIN_POINT_COUNT = 20_000
CHAMFER_POINT_COUNT = 2048
# The number of seeds for each named fractal, and of random systems for each number of maps.
TRIAL_COUNT = 10
RANDOM_SYSTEM_COUNT = 64
# The time budgets for a known and for an unknown number of maps.
FIT_SECONDS = 10
SEARCH_SECONDS = 60
# The level `k` of the indicator network φ_k at which samples are checked.
CHECK_LEVEL = 4

IMAGE_SIDE = 512
IMAGE_MARGIN = 16
IMAGE_POINT_COUNT = 200_000
IMAGE_COUNT = 20
# The peer is slower, and gets only the first images. Its time is split between search and refinement.
PEER_IMAGE_COUNT = 4
PEER_SEARCH_SECONDS = 18
PEER_REFINEMENT_SECONDS = 2
MIN_SUCCESSFUL_F1 = 0.99


class ImageTrial(NamedTuple):
    """The result of fitting one image."""

    seconds: float
    f1: float
    map_count: int


def measure_point_recovery() -> Iterator[dict[str, Any]]:
    """Fit the points of named fractals and of random systems, with the number of maps given."""
    for name in ("cantor", "sierpinski", "koch"):
        yield _measure_named_system(name)

    rng = np.random.default_rng(0)
    trials = []
    for seed in range(RANDOM_SYSTEM_COUNT):
        system = _sample_random_system(rng, map_count=4)
        model = _fit_affine_model(system.sample(16_384, 0), system.map_count, seed)
        trials.append([*_compute_chamfer_distances(model, system), model.history[-1]["seconds"]])
    model_distance, true_distance, seconds = np.mean(trials, 0)
    yield {
        "what": f"{RANDOM_SYSTEM_COUNT} random systems, mean",
        "chamfer": model_distance,
        "true": true_distance,
        "seconds": seconds,
    }


def measure_map_count_selection() -> Iterator[dict[str, Any]]:
    """Measure how often the number of maps of a random system is found from its points."""
    for map_count in (4, 8, 12):
        rng = np.random.default_rng(map_count)
        trials = []
        for _ in range(TRIAL_COUNT):
            system = _sample_random_system(rng, map_count)
            start_time = perf_counter()
            model = ifsgen.fit(system.sample(TRAIN_POINT_COUNT, 0), "affine", train={"seconds": SEARCH_SECONDS})
            seconds = perf_counter() - start_time
            model_distance, true_distance = _compute_chamfer_distances(model, system)
            trials.append([model.config.model["experts"] == map_count, model_distance / true_distance, seconds])

        correct_fraction, distance_ratio, seconds = np.mean(trials, 0)
        yield {
            "what": f"points of {map_count} maps, mean of {TRIAL_COUNT}",
            "counted": correct_fraction,
            "chamfer_over_true": distance_ratio,
            "seconds": seconds,
        }


def measure_image_recovery() -> Iterator[dict[str, Any]]:
    """Fit images of random systems without the number of maps, and compare with a peer that is given it."""
    for map_count in (4, 8, 12, 20):
        rng = np.random.default_rng(map_count)
        trials = []
        peer_trials = []
        for index in range(IMAGE_COUNT):
            mask = _render_attractor(_sample_random_system(rng, map_count))
            trials.append(_fit_image(mask))
            if index < PEER_IMAGE_COUNT:
                peer_trials.append(_fit_image_as_points(mask, map_count))

        yield _summarize_image_trials("ours", trials, map_count)
        yield _summarize_image_trials(f"ours, first {PEER_IMAGE_COUNT}", trials[:PEER_IMAGE_COUNT], map_count)
        yield _summarize_image_trials(f"peer, first {PEER_IMAGE_COUNT}", peer_trials, map_count)


def _measure_named_system(name: str) -> dict[str, Any]:
    system = resolve(name)
    trials = []
    for seed in range(TRIAL_COUNT):
        model = _fit_affine_model(system.sample(TRAIN_POINT_COUNT, seed), system.map_count, seed)
        result = check(model.sample(TRAIN_POINT_COUNT), system)
        relative_distance = result.hausdorff / result.diameter
        seconds = model.history[-1]["seconds"]
        trials.append([result.accepted[CHECK_LEVEL], result.covered[CHECK_LEVEL], relative_distance, seconds])

    accepted, covered, relative_distances, seconds = np.transpose(trials)
    is_successful = (accepted >= 0.9) & (covered == 1) & (relative_distances < 0.01)
    return {
        "what": f"{name}, worst of {TRIAL_COUNT} seeds",
        "good_seeds": int(is_successful.sum()),
        "accepted": accepted.min(),
        "covered": covered.min(),
        "hausdorff": relative_distances.max(),
        "seconds": seconds.max(),
    }


def _fit_affine_model(points: np.ndarray, map_count: int, seed: int) -> ifsgen.Model:
    return ifsgen.fit(points, {"name": "affine", "experts": map_count}, train={"seconds": FIT_SECONDS}, seed=seed)


def _compute_chamfer_distances(model: ifsgen.Model, system: AffineSystem) -> tuple[float, float]:
    """Return the RMS Chamfer distance to test points of the model's samples, and that of the true system's samples."""
    test_points = system.sample(CHAMFER_POINT_COUNT, 1)

    def compute_distance(samples: np.ndarray) -> float:
        to_samples, _ = KDTree(samples).query(test_points)
        to_test_points, _ = KDTree(test_points).query(samples)
        return float(np.sqrt(np.mean(np.square([to_samples, to_test_points]))))

    model_samples = model.sample(CHAMFER_POINT_COUNT)
    true_samples = system.sample(CHAMFER_POINT_COUNT, 2)
    return compute_distance(model_samples), compute_distance(true_samples)


def _sample_random_system(rng: np.random.Generator, map_count: int) -> AffineSystem:
    """Sample maps with singular values in [0.2, 0.7], and with probabilities proportional to their determinants.

    With more than four maps, each is scaled down so that their total area stays that of four.
    """

    def sample_rotations() -> np.ndarray:
        angles = rng.uniform(0, 2 * np.pi, map_count)
        return np.array([[[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]] for angle in angles])

    left_rotations = sample_rotations()
    scalings = np.eye(2) * rng.uniform(0.2, 0.7, (map_count, 1, 2))
    linear = left_rotations @ scalings @ sample_rotations() * min(1, 4 / map_count) ** 0.5
    fixed_points = rng.uniform(-0.75, 0.75, (map_count, 2, 1))
    offsets = (fixed_points - linear @ fixed_points)[..., 0]
    determinants = np.linalg.det(linear)
    return AffineSystem(linear, offsets, determinants / determinants.sum())


def _rasterize_points(points: np.ndarray) -> np.ndarray:
    """Return the mask of the pixels that contain any of `points`, which are in pixel units with y up."""
    counts, _, _ = np.histogram2d(points[:, 1], points[:, 0], IMAGE_SIDE, [(0, IMAGE_SIDE), (0, IMAGE_SIDE)])
    return counts[::-1] > 0


def _render_attractor(system: AffineSystem) -> np.ndarray:
    points = system.sample(IMAGE_POINT_COUNT)
    inner_side = IMAGE_SIDE - 2 * IMAGE_MARGIN
    return _rasterize_points(IMAGE_MARGIN + inner_side * (points - points.min(0)) / np.ptp(points, axis=0).max())


def _compute_f1(mask: np.ndarray, samples: np.ndarray) -> float:
    """Compute the F1 score at a tolerance of one pixel. Samples outside the image lower the precision."""
    sample_mask = _rasterize_points(samples)
    inside_fraction = ((samples >= 0) & (samples <= IMAGE_SIDE)).all(1).mean()
    precision = inside_fraction * dilate_mask(mask)[sample_mask].mean()
    recall = dilate_mask(sample_mask)[mask].mean()
    return float(2 * precision * recall / (precision + recall))


def _fit_image(mask: np.ndarray) -> ImageTrial:
    start_time = perf_counter()
    model = ifsgen.fit(Image.fromarray(mask), train={"seconds": SEARCH_SECONDS})
    seconds = perf_counter() - start_time
    return ImageTrial(seconds, _compute_f1(mask, model.sample(IMAGE_POINT_COUNT)), model.config.model["experts"])


def _fit_image_as_points(mask: np.ndarray, map_count: int) -> ImageTrial:
    """Run the peer: the evolutionary search for points, on the centers of the foreground pixels."""
    start_time = perf_counter()
    centers = compute_foreground_centers(mask)
    mean = centers.mean(0)
    scale = centers.var(0).mean() ** 0.5
    points = (centers - mean) / scale

    rng = np.random.default_rng(0)
    budget = TimeBudget(PEER_SEARCH_SECONDS, nominal_seconds=0)
    maps = search_maps(points, map_count, rng, budget, ContractionConstraints(0.9), use_image_search=False)
    maps = refine_maps(points, maps, seed=0, seconds=PEER_REFINEMENT_SECONDS)
    samples = AffineSystem(*maps).sample(IMAGE_POINT_COUNT) * scale + mean
    return ImageTrial(perf_counter() - start_time, _compute_f1(mask, samples), map_count)


def _summarize_image_trials(method: str, trials: list[ImageTrial], map_count: int) -> dict[str, Any]:
    seconds, f1_scores, map_counts = np.transpose(trials)
    return {
        "what": f"pictures of {map_count} maps, {method}",
        "good": int(np.sum(f1_scores >= MIN_SUCCESSFUL_F1)),
        "counted": int(np.sum(map_counts == map_count)),
        "worst_f1": f1_scores.min(),
        "mean_f1": f1_scores.mean(),
        "median_seconds": np.median(seconds),
        "most_seconds": seconds.max(),
    }
