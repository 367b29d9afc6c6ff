"""Sample quality against fitting time, for ifsgen and its peers on the same latents. `run.py` runs this."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import peers
import torch
from matplotlib.figure import Figure
from scores import ImageScorer, PointScorer, Scorer
from sklearn.datasets import make_moons

import ifsgen
import ifsgen.data
from ifsgen.config import DataConfig

ARCHITECTURE_NAMES = ("cascade", "moe", "gated_moe", "resnet", "resnet_softplus", "transformer")
PEERS = {
    "em": peers.fit_torch_mixture,
    "mixture": peers.fit_sklearn_mixture,
    "flow": peers.fit_flow_matching,
    "plain": peers.fit_plain_ifs,
}

# A budget is a number of components for the two mixtures. Otherwise it is a number of seconds, or one of these.
INITIALIZATION_ONLY = 0
DEFAULT_STEPS = -1
IMAGE_BUDGETS = {name: [120] for name in ARCHITECTURE_NAMES} | {
    "cascade": [INITIALIZATION_ONLY, 10, DEFAULT_STEPS, 120],
    "em": [256],
    "mixture": [10],
    "flow": [120],
    "plain": [120],
}
POINT_BUDGETS = {name: [DEFAULT_STEPS] for name in ARCHITECTURE_NAMES} | {
    "cascade": [INITIALIZATION_ONLY, DEFAULT_STEPS],
    "em": [256],
    "mixture": [64],
    "flow": [30],
    "plain": [30],
}


class FittedMethod(NamedTuple):
    """A function that samples latents, and statistics of the fit such as its `seconds`."""

    sample_latents: peers.Sampler
    statistics: dict[str, float]


@dataclass
class QualityTask:
    """A dataset, its scorer, and the run whose latents every method fits and whose decoder every method uses."""

    name: str
    data: np.ndarray
    scorer: Scorer
    base_run: Path
    base_model: ifsgen.Model

    def fit_method(self, method: str, budget: int, seed: int) -> FittedMethod:
        """Fit the peer or the ifsgen architecture called `method`."""
        if method in PEERS:
            torch.manual_seed(seed)
            np.random.seed(seed)
            start_time = perf_counter()
            sampler = PEERS[method](torch.from_numpy(self.base_model.data.latents), budget)
            return FittedMethod(sampler, {"seconds": perf_counter() - start_time})

        train = {INITIALIZATION_ONLY: {"steps": 0}, DEFAULT_STEPS: {}}.get(budget, {"seconds": budget})
        autoencoder = {"from_run": self.base_run}
        model = ifsgen.fit(self.data, method, autoencoder=autoencoder, train=train, seed=seed, device="cpu")
        burn_in_steps = model.burn_in()
        statistics = {
            "seconds": model.history[-1]["seconds"],
            "constant": model.certificate.constant,
            "burn_in": burn_in_steps,
            "memory": model.system.get_autoregressive_coefficient() or 1.0,
        }
        return FittedMethod(
            lambda count: model.sampler.sample_latents(count, seed, steps=burn_in_steps).numpy(), statistics
        )


def load_labeled_images(name: str, root: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the `images` and `labels` of `ROOT/NAME/train.npz` if it exists, and otherwise those of `data=NAME`."""
    path = root / name / "train.npz"
    if path.exists():
        with np.load(path) as file:
            return file["images"], file["labels"]

    dataset = ifsgen.data.load(DataConfig(name, root=str(root)), seed=0)
    if dataset.labels is None:
        raise SystemExit(f"the copy of {name} in {root} has no labels; add them, or set --root to an empty directory.")
    return dataset.values, dataset.labels.indices


def create_task(source: str, root: Path, output_directory: Path, columns: list[str] | None) -> QualityTask:
    """Load the data and fit its latent space, unless an earlier call saved one in `output_directory`.

    Args:
        source: "mnist", "cifar10", "moons", or the path of a table. Half of the points are the test set.
        root: The directory of the image datasets.
        output_directory: Where the base run is kept.
        columns: The columns of the table to use, by default all.
    """
    if source in ("mnist", "cifar10"):
        data, labels = load_labeled_images(source, root)
        scorer = ImageScorer(data, labels)
        held_out_fraction = 0.1
    else:
        if source == "moons":
            points, _ = make_moons(40_000, noise=0.05, random_state=0)
        else:
            points = ifsgen.data.load(DataConfig("points", source, columns=columns), seed=0).values
        data, test = np.array_split(np.random.default_rng(0).permutation(points), 2)
        scorer = PointScorer(data, test)
        held_out_fraction = 0.001  # the scorer has its own test set

    name = Path(source).stem
    base_run = output_directory / f"{name}-latents"
    if not base_run.exists():
        ifsgen.fit(data, out=base_run, store_data=True, held_out=held_out_fraction, train={"steps": 0}, device="cpu")
    return QualityTask(name, data, scorer, base_run, ifsgen.load(base_run, "cpu"))


def measure_quality(
    task: QualityTask, seeds: list[int], selected_methods: list[str] | None, sample_directory: Path
) -> Iterator[dict[str, Any]]:
    """Fit and score each method at each of its budgets, and save the samples in `sample_directory`.

    `selected_methods` holds entries of the form `method` or `method:budget`. By default all are run.
    """
    is_images = isinstance(task.scorer, ImageScorer)
    train_latents = task.base_model.data.latents
    sample_count = task.scorer.sample_count
    method_budgets = [
        (method, budget)
        for method, budgets in (IMAGE_BUDGETS if is_images else POINT_BUDGETS).items()
        for budget in budgets
        if not selected_methods or method in selected_methods or f"{method}:{budget}" in selected_methods
    ]

    def score_latents(latents: np.ndarray, method: str, budget: int, seed: int) -> dict[str, Any]:
        samples = task.base_model.decode(latents)
        np.save(sample_directory / f"{task.name}-{method}-{budget}-{seed}.npy", samples)
        variance_ratio = float(latents.var(0).sum() / train_latents.var(0).sum())
        result = {"method": method, "budget": budget, "seed": seed, "variance": variance_ratio}
        return result | task.scorer.score(samples)

    for seed in seeds:
        if is_images:  # reconstructed training images give the best score that the decoder allows
            latents = np.random.default_rng([seed, 1]).permutation(train_latents)[:sample_count]
            yield score_latents(latents, "floor", 0, seed)

        for method, budget in method_budgets:
            sample_latents, statistics = task.fit_method(method, budget, seed)
            start_time = perf_counter()
            latents = sample_latents(sample_count)
            statistics["sample_seconds"] = perf_counter() - start_time
            yield score_latents(latents, method, budget, seed) | statistics


def format_summary(results: pd.DataFrame) -> str:
    """Return a table of the means over seeds."""
    groups = results.groupby(["data", "method", "budget"])
    return groups.mean().drop(columns="seed").assign(runs=groups.size()).round(3).to_string(na_rep="")


def plot_results(results: pd.DataFrame, path: Path) -> None:
    """Plot the primary score against the fitting time, as the mean and range over seeds, in one panel per dataset."""
    datasets = results.groupby("data", sort=False)
    figure = Figure(figsize=(4.4 * len(datasets) + 2, 3.8), layout="constrained")
    legend_handles = {}
    for (name, rows), axes in zip(datasets, figure.subplots(1, len(datasets), squeeze=False)[0], strict=True):
        is_images = ImageScorer.primary_score in rows.dropna(axis="columns", how="all")
        score = ImageScorer.primary_score if is_images else PointScorer.primary_score

        for color_index, method in enumerate(IMAGE_BUDGETS):
            method_rows = rows[rows["method"] == method]
            if method_rows.empty:
                continue
            points = method_rows.groupby("budget").agg(
                seconds=("seconds", "mean"), center=(score, "mean"), low=(score, "min"), high=(score, "max")
            )
            points = points.sort_values("seconds")
            errors = np.abs([points["center"] - points["low"], points["high"] - points["center"]])
            legend_handles[method] = axes.errorbar(
                points["seconds"], points["center"], errors, fmt="o-", color=f"C{color_index}", capsize=2
            )

        floor_scores = rows.loc[rows["method"] == "floor", score]
        if not floor_scores.empty:
            legend_handles["reconstruction floor"] = axes.axhline(floor_scores.mean(), color="gray", linestyle=":")
        axes.set(title=name, xscale="log", yscale="log", xlabel="seconds of fitting", ylabel=score.replace("_", " "))

    figure.legend(legend_handles.values(), legend_handles.keys(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)
