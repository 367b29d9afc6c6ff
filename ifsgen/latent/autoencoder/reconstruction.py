"""The first stage of the autoencoder's training, which minimizes a pixel-wise reconstruction loss."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ifsgen.latent.autoencoder.network import Autoencoder, images_to_tensor
from ifsgen.runtime.devices import autocast_bfloat16
from ifsgen.runtime.distributed import get_world_size
from ifsgen.runtime.loop import Stage
from ifsgen.runtime.optimizer import Optimizer

# Noise on the codes, relative to their standard deviations. It keeps the decoder from relying on low-variance
# directions, which whitening would amplify.
RELATIVE_CODE_NOISE_STD = 0.05
LOGGED_LOSS_IMAGE_COUNT = 32  # The loss is only logged, and costs far more than its gradient.
AUGMENTATION_GROUP_COUNT = 4  # Each group of augmented images in a batch shares one shift.
SIDE_PER_SHIFT_PIXEL = 16  # An augmented image is shifted by at most 1/16 of its shorter side.


class ImageStage(Stage):
    """A stage that trains part of an autoencoder on random batches of images.

    Args:
        network: The autoencoder.
        images: All images, as uint8 of shape `(n, height, width, channels)`. They stay on the host, or memory-mapped
            on the disk, until a batch is sampled.
        rows: The indices of the training images.
        batch_size: The number of images in a batch on this rank.
        learning_rate: The peak learning rate.
    """

    learning_rate_setting = "autoencoder.rate"
    loss_limit = 1e4

    def __init__(
        self, network: Autoencoder, images: np.ndarray, rows: np.ndarray, batch_size: int, learning_rate: float
    ) -> None:
        super().__init__()
        self.network = network
        self.images = images
        self.rows = rows
        self.batch_size = batch_size
        self.learning_rate = learning_rate

    def create_host_generator(self, generator: torch.Generator) -> torch.Generator:
        """Derive a CPU generator from the step's `generator`, so that sampling indices never waits for a GPU."""
        return torch.Generator().manual_seed(generator.initial_seed() ^ 1)

    def sample_batch(self, host_generator: torch.Generator, device: torch.device) -> Tensor:
        """Sample training images with replacement, as pixels of shape `(batch_size, channels, height, width)`."""
        indices = torch.randint(len(self.rows), (self.batch_size,), generator=host_generator).numpy()
        return images_to_tensor(self.images[self.rows[indices]], device)


class AutoencoderStage(ImageStage):
    """Trains the encoder and the decoder on the binary cross-entropy between an image and its reconstruction.

    `batch_size` is the total over all ranks. The fraction `augmented_fraction` of each batch is shifted and mirrored,
    so that the network does not memorize a small dataset.
    """

    name = "autoencoder"

    def __init__(
        self,
        network: Autoencoder,
        images: np.ndarray,
        rows: np.ndarray,
        batch_size: int,
        learning_rate: float,
        augmented_fraction: float = 0,
    ) -> None:
        super().__init__(network, images, rows, max(2, batch_size // get_world_size()), learning_rate)
        self.augmented_fraction = augmented_fraction
        self.optimiser = Optimizer(network.parameters(), muon=True)

    def backward(self, step: int, progress: float, generator: torch.Generator) -> Tensor:
        host_generator = self.create_host_generator(generator)
        pixels = self.sample_batch(host_generator, generator.device)
        if self.augmented_fraction:
            pixels = _augment_batch(pixels, self.augmented_fraction, host_generator)

        with autocast_bfloat16(pixels.device):
            codes = self.network.encode(pixels).float()
            noise = torch.randn(codes.shape, generator=generator, device=generator.device)
            code_stds = (codes.var(0) + 1e-12).sqrt()
            logits = self.network.decode_logits(codes + RELATIVE_CODE_NOISE_STD * code_stds * noise).float()

        # The gradient of the mean cross-entropy with respect to the logits is `(sigmoid(logits) − pixels) / numel`.
        logits.backward(logits.detach().sigmoid().sub_(pixels).div_(pixels.numel()))
        logged = slice(LOGGED_LOSS_IMAGE_COUNT)
        return F.binary_cross_entropy_with_logits(logits.detach()[logged], pixels[logged])


def _augment_batch(pixels: Tensor, fraction: float, host_generator: torch.Generator) -> Tensor:
    """Shift a `fraction` of the images at random, and mirror half of those horizontally."""
    height, width = pixels.shape[2:]
    max_shift = min(height, width) // SIDE_PER_SHIFT_PIXEL
    group_size = round(fraction * len(pixels)) // AUGMENTATION_GROUP_COUNT
    augmented_count = AUGMENTATION_GROUP_COUNT * group_size

    groups = [pixels[augmented_count:]]
    if group_size > 0:
        for index, group in enumerate(pixels[:augmented_count].split(group_size)):
            top, left = torch.randint(2 * max_shift + 1, (2,), generator=host_generator).tolist()
            padded = F.pad(group, [max_shift] * 4, "replicate")
            shifted = padded[:, :, top : top + height, left : left + width]
            groups.append(shifted.flip(3) if index % 2 == 1 else shifted)
    return torch.cat(groups).contiguous(memory_format=torch.channels_last)
