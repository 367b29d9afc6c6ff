"""Test whether the kernel bound distinguishes the samples of an MNIST run from corrupted versions of them.

Run `python benchmarks/sensitivity.py RUN`. The samples are rescaled, or all those of one digit are removed.
"""

import argparse

import torch
from torch import Tensor

import ifsgen
from ifsgen.evaluation.bounds.kernel import GaussianKernel
from ifsgen.neighbors import find_nearest_neighbors

# As in the report.
SAMPLES_PER_HELD_OUT_ROW = 4
ALPHA = 0.05
# A sample's digit is the label of its nearest neighbor among this many training rows.
REFERENCE_ROW_COUNT = 10_000
CHUNK_SIZE = 1000


def classify_samples(samples: Tensor, model: ifsgen.Model) -> Tensor:
    """Return the digit of each latent sample."""
    references = torch.from_numpy(model.data.latents[:REFERENCE_ROW_COUNT])
    labels = torch.from_numpy(model.data.training_labels.indices[:REFERENCE_ROW_COUNT])
    indices = [find_nearest_neighbors(chunk, references, 1).indices[:, 0] for chunk in samples.split(CHUNK_SIZE)]
    return labels[torch.cat(indices)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a finished run of data=mnist")
    model = ifsgen.load(parser.parse_args().run, "cpu")
    if model.labels is None:
        parser.error("the run has no labels; train it with MNIST's label file next to its images.")

    held_out = torch.from_numpy(model.data.held_out)
    required_count = SAMPLES_PER_HELD_OUT_ROW * len(held_out)
    # A quarter more, so that enough samples remain after a digit is removed.
    samples = model.sampler.sample_latents(required_count * 5 // 4, model.config.seed)
    digits = classify_samples(samples, model)
    variants = {f"scaled by {factor}": factor * samples for factor in (1, 0.9, 1.1)}
    variants |= {f"without {digit}": samples[digits != digit] for digit in range(10)}

    kernel = GaussianKernel(torch.from_numpy(model.data.latents))
    for name, variant in variants.items():
        grouped_samples = variant[:required_count].view(len(held_out), SAMPLES_PER_HELD_OUT_ROW, -1)
        bounds = kernel.compute_bounds(held_out, grouped_samples, ALPHA)
        print(f"{name:14}", *(f"{key}={value:.4f}" for key, value in bounds._asdict().items()), flush=True)


if __name__ == "__main__":
    main()
