"""Time each feature, from Python and from the command line, on small and large inputs.

`run.py --timings SUITE` runs the entries of `SUITES`. Each yields one result per measurement.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import peers
import recovery
import torch

import ifsgen
from ifsgen.api.job import build_training_stage
from ifsgen.config import Config, parse_config
from ifsgen.evaluation.check import check
from ifsgen.systems import Block

SCRIPTS_DIRECTORY = Path(__file__).parent.parent / "scripts"
ARCHITECTURE_NAMES = ("cascade", "moe", "gated_moe", "affine", "resnet", "resnet_softplus", "transformer")
# The sizes of MNIST's training and held-out sets.
TRAIN_ROW_COUNT = 54_000
HELD_OUT_ROW_COUNT = 6000
CLUSTER_COUNT = 20

# Runs its arguments as a command, and prints the command's peak memory in kB. A child process inherits the peak memory
# of its parent, so the command must be started by a small process and not by this one.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], capture_output=True, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

type Results = Iterator[dict[str, Any]]


class StepTiming(NamedTuple):
    """The seconds per training step, and the block that was trained."""

    seconds: float
    block: Block


def time_call(function: Callable[..., object], *arguments: Any, repeats: int = 1) -> float:
    """Return the median seconds of `repeats` calls of `function(*arguments)`."""
    durations = []
    for _ in range(repeats):
        start_time = perf_counter()
        function(*arguments)
        durations.append(perf_counter() - start_time)
    return statistics.median(durations)


def generate_clusters(row_count: int, dim: int) -> np.ndarray:
    """Sample a Gaussian mixture whose coordinates have a variance of about 1."""
    rng = np.random.default_rng(dim)
    centers = rng.normal(size=(CLUSTER_COUNT, dim))
    points = centers[rng.integers(CLUSTER_COUNT, size=row_count)] + rng.normal(size=(row_count, dim))
    return 0.7 * points.astype(np.float32)


def time_training_step(dim: int, repeats: int = 5, **settings: Any) -> StepTiming:
    """Time one training step, including the amortized cost of the periodic contraction update."""
    latents = torch.from_numpy(generate_clusters(TRAIN_ROW_COUNT, dim))
    config, stage = build_training_stage(parse_config(Config, settings), latents, HELD_OUT_ROW_COUNT)
    generator = torch.Generator()
    stage.begin(0.2)

    def run_step(step_index: int) -> None:
        stage.backward(step_index, 0.5, generator)
        stage.optimiser.step(1e-4)
        stage.after_step()

    run_step(0)  # warm-up
    # Step 0 includes the contraction update, and step 1 does not.
    step_seconds = time_call(run_step, 1, repeats=repeats)
    update_seconds = max(0, time_call(run_step, 0) - step_seconds)
    return StepTiming(step_seconds + update_seconds / config.contraction.every, stage.block)


def time_training_steps() -> Results:
    """Time a step and a certificate of each architecture, and the default loss against geomloss's."""
    for dim, name in itertools.product((2, 32, 256), ARCHITECTURE_NAMES):
        seconds, block = time_training_step(dim, model=name)
        yield {"what": f"step, {name}", "dim": dim, "seconds": seconds, "certificate": time_call(block.certificate)}

    for batch_size in (512, 2048, None):
        seconds = time_training_step(32, repeats=21, train={"batch": batch_size}).seconds
        result = {"what": f"step, batch {batch_size or 'default'}", "dim": 32, "seconds": seconds}
        if batch_size is not None:
            geomloss_seconds = time_training_step(32, train={"batch": batch_size}, loss={"name": "sinkhorn"}).seconds
            result |= {"geomloss": geomloss_seconds, "ratio": geomloss_seconds / seconds}
        yield result


def time_fractal_operations() -> Results:
    """Time sampling against NumPy's chaos game, the check of samples, and the indicator network φ_k."""
    system = ifsgen.constructor.resolve("sierpinski")
    model = ifsgen.fit(system.sample(20_000, 0), {"name": "affine", "experts": 3}, device="cpu")
    learned = model.affine_system()
    point_count = 10**6
    burn_in_steps = model.burn_in()

    seconds = time_call(model.sample, point_count, repeats=3)
    maps = (learned.linear, learned.offset, learned.probabilities)
    numpy_seconds = time_call(peers.run_chaos_game, *maps, point_count, burn_in_steps, repeats=3)
    yield {
        "what": f"chaos game, {point_count:,} chains of {burn_in_steps} steps",
        "seconds": seconds,
        "numpy": numpy_seconds,
        "ratio": numpy_seconds / seconds,
    }

    def sample_and_check(sample_count: int) -> None:
        check(model.sample(sample_count), system)

    for sample_count in (10_000, 100_000):
        yield {"what": f"check, {sample_count:,} samples", "seconds": time_call(sample_and_check, sample_count)}

    points = torch.rand(point_count, 2, dtype=torch.float64)
    for k in (5, 10, 20):
        indicator = ifsgen.constructor.indicator("cantor_dust", k)
        yield {"what": f"φ_{k} of cantor_dust, {point_count:,} points", "seconds": time_call(indicator, points)}


def time_python_api() -> Results:
    """Time fitting, sampling and the report for points, and an autoencoder step for images."""
    for dim, row_count in itertools.product((2, 32, 256), (6_000, 60_000)):
        start_time = perf_counter()
        model = ifsgen.fit(generate_clusters(row_count, dim), train={"steps": 20}, device="cpu")
        result = {"what": f"Python, {row_count:,} points", "dim": dim, "fit_20_steps": perf_counter() - start_time}
        result["sample"] = time_call(model.sample, row_count)
        with tempfile.TemporaryDirectory() as directory:
            result["report"] = time_call(ifsgen.write_report, model, directory)
        yield result

    for shape in [(8, 8, 1), (28, 28, 1), (32, 32, 3), (64, 64, 3)]:
        images = np.random.default_rng(0).integers(256, size=(300, *shape), dtype=np.uint8)
        model = ifsgen.fit(images, autoencoder={"steps": 8, "batch": 256}, train={"steps": 0}, device="cpu")
        elapsed = [entry["seconds"] for entry in model.history if entry["stage"] == "autoencoder" and "loss" in entry]
        yield {"what": f"autoencoder step, 256 images of {shape}", "seconds": float(np.median(np.diff(elapsed)))}


def time_command(directory: str, script_name: str, *overrides: str) -> dict[str, Any]:
    """Run a script in `directory`, and return its seconds and its peak memory."""
    command = [sys.executable, SCRIPTS_DIRECTORY / script_name, *overrides]
    start_time = perf_counter()
    peak_kilobytes = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command], cwd=directory))
    seconds = perf_counter() - start_time
    return {"what": " ".join([script_name, *overrides]), "seconds": seconds, "GB": peak_kilobytes / 1e6}


def time_commands() -> Results:
    """Time each script as its own process."""
    commands = [
        "train.py --help",
        "train.py out=digits",
        "train.py data=moons data.points=100000 out=moons100000",
        "train.py data=moons data.points=1000000 out=moons1000000",
        "sample.py run=moons100000 n=1000000 out=1000000.npy",
        "sample.py run=moons100000 n=10000000 out=10000000.npy",
        "train.py data=points data.path=latents.npy train.steps=100 out=latents",
        "report.py run=latents",
        "train.py data=fractal data.system=koch model=affine out=koch",
        "check.py run=koch",
        "construct.py system=sierpinski k=6 out=phi",
    ]
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "latents.npy"), generate_clusters(60_000, 32))
        for command in commands:
            yield time_command(directory, *command.split())


SUITES: dict[str, Callable[[], Results]] = {
    "steps": time_training_steps,
    "fractals": time_fractal_operations,
    "python": time_python_api,
    "commands": time_commands,
    "recovery": recovery.measure_point_recovery,
    "counts": recovery.measure_map_count_selection,
    "pictures": recovery.measure_image_recovery,
}
