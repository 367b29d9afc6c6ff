"""The second stage of the autoencoder's training ("sharpening"), which restores the detail that a pixel loss averages.

It trains only the refiner, so the encoder and the latents do not change. The loss is the debiased optimal transport
that also trains the IFS, here between the features of decoded images and those of real images, as in Deng et al.,
*Generative Modeling via Drifting* (arXiv 2602.04770).

A *feature set* is a tensor of shape `(location_count, batch_size, feature_dim)`. Each location is a separate transport
problem over the images of the batch.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ifsgen.latent.autoencoder.network import Autoencoder
from ifsgen.latent.autoencoder.reconstruction import ImageStage
from ifsgen.runtime.devices import autocast_bfloat16
from ifsgen.runtime.distributed import get_world_size
from ifsgen.runtime.optimizer import Optimizer
from ifsgen.transport import compute_energy_gradient

type FeatureNetwork = Callable[[Tensor], Sequence[Tensor]]  # from normalized RGB images to feature maps

FEATURE_MODEL_ID = "timm/resnet18.a1_in1k"
IMAGENET_PIXEL_MEAN = 0.45  # over all three channels
IMAGENET_PIXEL_STD = 0.225
# The feature network was trained on larger images, and would mistake noise in small ones for structure.
UPSAMPLING_FACTOR = 2
MAX_FEATURE_MAP_SIDE = 4  # Larger feature maps are pooled, which limits the number of transport problems.

MAX_CROP_SIDE = 32  # pixels; the loss sees larger images through random crops, so its cost does not grow with them
# Checkerboard artifacts need a fixed alignment of the decoder's grid with that of the features, so crops are shifted.
MAX_CROP_SHIFT = 2

PATCH_SIZE = 4
PATCH_COUNT = 32

SINKHORN_EPSILON = 0.15  # for features of unit norm
SINKHORN_ITERATIONS = 3
MAX_CODE_NOISE_RATIO = 0.6  # The codes get noise, because sampled latents lie between the training latents.
LOW_FREQUENCY_LOSS_WEIGHT = 1.2  # on the change to the downsampled image, relative to the pixels' variance
LOW_FREQUENCY_SIDE = 16  # the approximate side of that downsampled image


class SharpeningStage(ImageStage):
    """Trains `network.refiner` to match the distribution of the features that `feature_network` gives real images.

    `batch_size` is the total over all ranks.
    """

    name = "sharpening"

    def __init__(
        self,
        network: Autoencoder,
        feature_network: FeatureNetwork,
        images: np.ndarray,
        rows: np.ndarray,
        batch_size: int,
        learning_rate: float,
    ) -> None:
        half_batch_size = max(2, batch_size // get_world_size() // 2)
        super().__init__(network, images, rows, 2 * half_batch_size, learning_rate)
        assert network.refiner is not None
        # A partial is not registered as a submodule, so checkpoints omit the pretrained weights.
        self._compute_feature_maps = partial(feature_network)
        self.optimiser = Optimizer(network.refiner.parameters(), muon=True)

    def backward(self, step: int, progress: float, generator: torch.Generator) -> Tensor:
        host_generator = self.create_host_generator(generator)
        real_pixels = self.sample_batch(host_generator, generator.device)

        with autocast_bfloat16(real_pixels.device):
            with torch.no_grad():
                codes = _perturb_codes(self.network.encode(real_pixels).float(), generator)
                feature_grid = self.network.compute_feature_grid(codes)
                base_logits = self.network.compute_base_logits(feature_grid).float()
            # On a CPU, torch 2.11 crashes in the backward pass of a channels-last `GroupNorm` whose input needs no
            # gradient. This gradient is unused.
            feature_grid.requires_grad_()
            decoded_pixels = (base_logits + self.network.compute_detail_logits(codes, feature_grid).float()).sigmoid()

            crops = _sample_crop(torch.cat([decoded_pixels, real_pixels]), host_generator)
            decoded_sets = self._compute_feature_sets(crops[: self.batch_size])
            with torch.no_grad():
                real_sets = self._compute_feature_sets(crops[self.batch_size :])

        patch_locations = torch.randint(2**30, (PATCH_COUNT,), generator=generator, device=generator.device)
        decoded_sets.append(_extract_high_frequency_patches(crops[: self.batch_size], patch_locations))
        real_sets.append(_extract_high_frequency_patches(crops[self.batch_size :], patch_locations))

        # The surrogate has the gradient of the loss, but not its value.
        surrogate = _compute_low_frequency_loss(decoded_pixels, base_logits.sigmoid(), real_pixels)
        squared_gradient_norms = []
        for decoded_set, real_set in zip(decoded_sets, real_sets, strict=True):
            decoded_halves, real_halves = _standardize_and_halve(decoded_set.float(), real_set.detach().float())
            # Each half of the decoded batch is attracted to the real images of the other half, and repelled from the
            # decoded versions of those same images. Most of the noise of the two transport plans then cancels.
            gradient = compute_energy_gradient(
                decoded_halves, real_halves.flip(0), SINKHORN_EPSILON, SINKHORN_ITERATIONS, compute_loss=False
            ).gradient
            surrogate = surrogate + (gradient * decoded_halves).sum(-1).mean()
            squared_gradient_norms.append(gradient.square().sum(-1).mean())
        surrogate.backward()
        return torch.stack(squared_gradient_norms).mean()

    def _compute_feature_sets(self, pixels: Tensor) -> list[Tensor]:
        """Return two feature sets for each feature map: its locations, and its spatial mean and standard deviation."""
        rgb = pixels[:, :3] if pixels.shape[1] >= 3 else pixels[:, :1].expand(-1, 3, -1, -1)
        normalized = (rgb - IMAGENET_PIXEL_MEAN) / IMAGENET_PIXEL_STD
        upsampled = F.interpolate(normalized, scale_factor=UPSAMPLING_FACTOR, mode="bilinear")

        feature_sets = []
        for feature_map in self._compute_feature_maps(upsampled.contiguous(memory_format=torch.channels_last)):
            mean = feature_map.mean((2, 3))
            std = ((feature_map - mean[..., None, None]).square().mean((2, 3)) + 1e-4).sqrt()
            if feature_map.shape[2] > MAX_FEATURE_MAP_SIDE:
                feature_map = F.adaptive_avg_pool2d(feature_map, MAX_FEATURE_MAP_SIDE)
            feature_sets.append(feature_map.flatten(2).permute(2, 0, 1))
            feature_sets.append(torch.cat([mean, std], 1)[None])
        return feature_sets


def load_feature_network(device: torch.device) -> nn.Module:
    """Load the first three stages of a pretrained ResNet-18 from Hugging Face, or from its local cache."""
    import timm

    with torch.random.fork_rng(devices=[]):
        network = timm.create_model(
            f"hf-hub:{FEATURE_MODEL_ID}", pretrained=True, features_only=True, out_indices=(1, 2, 3)
        )
    return network.eval().requires_grad_(False).to(device).to(memory_format=torch.channels_last)


def _perturb_codes(codes: Tensor, generator: torch.Generator) -> Tensor:
    """Return `mean + √(1 − r²) (codes − mean) + r · noise`, with `r ~ U(0, MAX_CODE_NOISE_RATIO)` for each row.

    The noise has the covariance of the batch, so the batch's mean and covariance are preserved in expectation.
    """
    batch_size = len(codes)
    mean = codes.mean(0)
    mixing_weights = torch.randn(batch_size, batch_size, generator=generator, device=generator.device)
    noise = mixing_weights @ (codes - mean) / batch_size**0.5
    noise_ratio = MAX_CODE_NOISE_RATIO * torch.rand(batch_size, 1, generator=generator, device=generator.device)
    return mean + (1 - noise_ratio**2).sqrt() * (codes - mean) + noise_ratio * noise


def _sample_crop(pixels: Tensor, host_generator: torch.Generator) -> Tensor:
    """Crop all images to one window of random size and position, and downsample it to at most `MAX_CROP_SIDE`."""
    height, width = pixels.shape[2:]
    zoom_exponent, top_fraction, left_fraction = torch.rand(3, generator=host_generator).tolist()
    zoom = max(1, min(height, width) / MAX_CROP_SIDE) ** zoom_exponent
    crop_height = min(height, round(MAX_CROP_SIDE * zoom))
    crop_width = min(width, round(MAX_CROP_SIDE * zoom))

    top = int(top_fraction * (height + 2 * MAX_CROP_SHIFT + 1 - crop_height))
    left = int(left_fraction * (width + 2 * MAX_CROP_SHIFT + 1 - crop_width))
    padded = F.pad(pixels, [MAX_CROP_SHIFT] * 4, "reflect")
    crops = padded[:, :, top : top + crop_height, left : left + crop_width]
    if max(crop_height, crop_width) > MAX_CROP_SIDE:
        return F.adaptive_avg_pool2d(crops, (MAX_CROP_SIDE, MAX_CROP_SIDE))
    return crops


def _extract_high_frequency_patches(pixels: Tensor, locations: Tensor) -> Tensor:
    """Return a feature set of high-pass-filtered patches. The feature network's first strides skip this detail.

    Args:
        pixels: The images, of shape `(batch_size, channels, height, width)`.
        locations: A non-negative integer for each patch. It is reduced modulo the number of possible positions.
    """
    high_frequencies = pixels[:, :, 1:-1, 1:-1] - F.avg_pool2d(pixels, 3, stride=1)
    height, width = high_frequencies.shape[2:]
    positions_per_row = width - PATCH_SIZE + 1
    positions = locations % ((height - PATCH_SIZE + 1) * positions_per_row)

    # The indices refer to the flattened image.
    corner_indices = positions // positions_per_row * width + positions % positions_per_row
    offsets = torch.arange(PATCH_SIZE, device=locations.device)
    pixel_indices = (corner_indices[:, None, None] + offsets[:, None] * width + offsets).flatten()
    patches = high_frequencies.flatten(2).index_select(2, pixel_indices).unflatten(2, (len(locations), -1))
    return patches.permute(2, 0, 1, 3).flatten(2)


def _compute_low_frequency_loss(decoded_pixels: Tensor, base_pixels: Tensor, real_pixels: Tensor) -> Tensor:
    """Penalize the refiner's change to the downsampled image, so that it adds detail and keeps the layout."""
    pool_size = max(2, min(real_pixels.shape[2:]) // LOW_FREQUENCY_SIDE)
    mean_squared_change = F.avg_pool2d(decoded_pixels - base_pixels, pool_size).square().mean()
    return LOW_FREQUENCY_LOSS_WEIGHT * mean_squared_change / (real_pixels.var(0).mean() + 1e-6)


def _standardize_and_halve(decoded_set: Tensor, real_set: Tensor) -> tuple[Tensor, Tensor]:
    """Scale both feature sets so that real features have a norm of about 1, and split each batch in two.

    Returns:
        The decoded and the real features, each of shape `(2, location_count, batch_size / 2, feature_dim)`.
    """
    mean = real_set.mean((0, 1))
    variance = (real_set - mean).square().mean((0, 1))
    # A tenth of the mean variance is added, so that nearly constant features are not amplified.
    scale = ((variance + 0.1 * variance.mean() + 1e-12) * len(mean)).rsqrt()

    def transform_set(feature_set: Tensor) -> Tensor:
        return ((feature_set - mean) * scale).unflatten(1, (2, -1)).transpose(0, 1).contiguous()

    return transform_set(decoded_set), transform_set(real_set)
