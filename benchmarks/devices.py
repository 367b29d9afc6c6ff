"""Time default jobs on one device, stage by stage.

Run `python benchmarks/devices.py cuda`, and then the same with `cpu` to compare.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from quality import ARCHITECTURE_NAMES, load_labeled_images
from scores import ImageScorer, PointScorer, Scorer
from sklearn.datasets import load_digits, make_moons

import ifsgen

DEFAULT_DATASET_NAMES = ("digits", "moons", "mnist")
DATASET_NAMES = (*DEFAULT_DATASET_NAMES, "cifar10")
SAMPLE_COUNT = 100_000


def time_job(data: np.ndarray, architecture: str, scorer: Scorer | None = None, **settings: Any) -> dict[str, Any]:
    """Fit a model, and return the seconds of each stage and the scores of its samples."""
    start_time = perf_counter()
    model = ifsgen.fit(data, architecture, **settings)
    result = {"model": architecture, "fit": perf_counter() - start_time}
    # The last entry of each stage has its total time, and the first entry of "ifs" that of the initialization.
    result |= {entry["stage"]: entry["seconds"] for entry in model.history}
    result["start"] = next(entry["seconds"] for entry in model.history if entry["stage"] == "ifs")

    start_time = perf_counter()
    samples = model.sample(SAMPLE_COUNT, seed=0)
    result["sample"] = perf_counter() - start_time

    if architecture == "cascade":
        with tempfile.TemporaryDirectory() as directory:
            start_time = perf_counter()
            report = ifsgen.write_report(model, directory)
            result["report"] = perf_counter() - start_time
        result["reconstruction"] = report.reconstruction

    result["constant"] = model.certificate.constant
    if scorer is not None:
        result |= scorer.score(samples[: scorer.sample_count])
    return result


def time_dataset(name: str, architectures: list[str], root: Path, **settings: Any) -> Iterator[dict[str, Any]]:
    """Time every architecture on moons and MNIST, and only the default one on digits and CIFAR-10."""
    if name == "digits":
        yield time_job((load_digits().images[..., None] * 15).astype(np.uint8), "cascade", **settings)
    elif name == "moons":
        train, test = np.split(make_moons(40_000, noise=0.05, random_state=0)[0], 2)
        for architecture in architectures:
            yield time_job(train, architecture, PointScorer(train, test), **settings)
    elif name == "cifar10":
        images, _ = load_labeled_images(name, root)
        yield time_job(images, "cascade", **settings)
    else:
        images, labels = load_labeled_images(name, root)
        scorer = ImageScorer(images, labels)
        with tempfile.TemporaryDirectory() as first_run:
            yield time_job(images, architectures[0], scorer, out=first_run, **settings)
            for architecture in architectures[1:]:
                yield time_job(images, architecture, scorer, autoencoder={"from_run": first_run}, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--data", nargs="+", default=DEFAULT_DATASET_NAMES, choices=DATASET_NAMES)
    parser.add_argument("--models", nargs="+", default=list(ARCHITECTURE_NAMES), choices=ARCHITECTURE_NAMES)
    parser.add_argument("--root", type=Path, default=Path("datasets"), help="the directory of the datasets")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    device_name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{device_name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name in options.data:
        for result in time_dataset(name, options.models, options.root, device=options.device, seed=options.seed):
            rounded = {key: round(value, 4) if isinstance(value, float) else value for key, value in result.items()}
            print(json.dumps({"data": name} | rounded), flush=True)


if __name__ == "__main__":
    main()
