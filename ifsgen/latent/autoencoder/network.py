"""A convolutional autoencoder for images of any size and channel count.

The names of submodules are keys in `space.safetensors` and in checkpoints. The order in which layers are constructed
decides their initial weights for a given seed.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_GRID_SIDE = 8  # Convolutions reduce an image to a grid of at most this many cells a side; linear layers follow.
MAX_SMALL_IMAGE_SIDE = 16  # Images up to this size have patches of 2 × 2 pixels, and larger ones of 4 × 4.
MIN_HIDDEN_SIZE = 128
MAX_HIDDEN_SIZE = 384  # The cost of a Muon step grows with the square of a linear layer's size.
REFINER_HIDDEN_SIZE = 192
MIN_REFINER_WIDTH = 16


def images_to_tensor(images: np.ndarray, device: torch.device) -> Tensor:
    """Convert uint8 `images` of shape `(n, height, width, channels)` to `(n, channels, height, width)` in [0, 1]."""
    return torch.tensor(images).to(device, non_blocking=True).permute(0, 3, 1, 2) / 255


def tensor_to_images(pixels: Tensor) -> np.ndarray:
    """Convert `pixels` in [0, 1] to uint8 images. This is the inverse of `images_to_tensor`."""
    return (255 * pixels).round_().byte().permute(0, 2, 3, 1).cpu().numpy()


class Autoencoder(nn.Module):
    """An autoencoder whose convolutions run on a grid of patches, never at full resolution, so it is fast on a CPU.

    Decoding has three parts. `expand` maps the codes to a coarse feature grid, `decoder` maps that grid to the logits
    of the pixels, and the optional `refiner` adds detail to those logits.

    Args:
        shape: The images' `(height, width, channels)`.
        code_count: The dimension of the codes.
        width: The number of channels of the convolutions.
        depth: The number of residual blocks at each resolution.
    """

    def __init__(self, shape: Sequence[int], code_count: int, width: int, depth: int = 0) -> None:
        super().__init__()
        self.image_height, self.image_width, self.image_channels = shape
        self.code_count = code_count
        self.width = width
        self.depth = depth

        longest_side = max(self.image_height, self.image_width)
        patch_size = 4 if longest_side > MAX_SMALL_IMAGE_SIDE else 2
        downsampling_count = max(0, math.ceil(math.log2(longest_side / patch_size / MAX_GRID_SIDE)))
        self.cell_size = patch_size * 2**downsampling_count  # the side of a grid cell, in pixels
        grid_height = math.ceil(self.image_height / self.cell_size)
        grid_width = math.ceil(self.image_width / self.cell_size)
        self.grid_shape = (grid_height, grid_width)
        # Images are padded on the right and at the bottom to whole cells, in the order that `F.pad` takes.
        self.padding = (0, -self.image_width % self.cell_size, 0, -self.image_height % self.cell_size)

        encoder_layers: list[nn.Module] = [
            nn.Conv2d(self.image_channels, width, 2 * patch_size, stride=patch_size, padding=patch_size // 2),
            nn.SiLU(),
        ]
        decoder_layers: list[nn.Module] = [nn.Conv2d(width, width, 3, padding=1), nn.SiLU()]
        for level in range(downsampling_count + 1):
            if level > 0:
                encoder_layers += [nn.Conv2d(width, width, 4, stride=2, padding=1), nn.SiLU()]
                decoder_layers += [nn.ConvTranspose2d(width, width, 4, stride=2, padding=1), nn.SiLU()]
            encoder_layers += [_ResidualBlock(width) for _ in range(depth)]
            decoder_layers += [_ResidualBlock(width) for _ in range(depth)]

        hidden_size = min(MAX_HIDDEN_SIZE, max(MIN_HIDDEN_SIZE, 4 * code_count))
        flattened_size = 2 * width * math.ceil(grid_height / 2) * math.ceil(grid_width / 2)
        self.encoder = nn.Sequential(
            *encoder_layers,
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Flatten(),
            nn.Linear(flattened_size, hidden_size),
            nn.SiLU(),
            nn.Linear(hidden_size, code_count),
        )
        self.expand = nn.Sequential(
            nn.Linear(code_count, hidden_size),
            nn.SiLU(),
            nn.Linear(hidden_size, grid_height * grid_width * width),
            nn.SiLU(),
        )
        self.decoder = nn.Sequential(
            *decoder_layers,
            nn.Conv2d(width, self.image_channels * patch_size**2, 3, padding=1),
            nn.PixelShuffle(patch_size),
        )
        self.refiner: _Refiner | None = None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def add_refiner(self) -> None:
        """Add an untrained refiner. Its output is zero, so decoded images do not change until it is trained."""
        refiner = _Refiner(
            self.grid_shape, self.cell_size, self.image_channels, self.code_count, self.width, self.depth
        )
        self.refiner = refiner.to(next(self.parameters()).device)

    def encode(self, pixels: Tensor) -> Tensor:
        """Map `pixels` of shape `(n, channels, height, width)` to codes of shape `(n, code_count)`."""
        return self.encoder(F.pad(pixels, self.padding) if any(self.padding) else pixels)

    def decode_logits(self, codes: Tensor) -> Tensor:
        """Map `codes` to the logits of the pixels, of shape `(n, channels, height, width)`."""
        feature_grid = self.compute_feature_grid(codes)
        logits = self.compute_base_logits(feature_grid)
        return logits if self.refiner is None else logits + self.compute_detail_logits(codes, feature_grid)

    def compute_feature_grid(self, codes: Tensor) -> Tensor:
        """Return the input of both the decoder and the refiner, of shape `(n, width, *grid_shape)`."""
        return _unflatten_grid(self.expand(codes), self.grid_shape)

    def compute_base_logits(self, feature_grid: Tensor) -> Tensor:
        """Return the decoder's logits, without the refiner's."""
        return self._crop(self.decoder(feature_grid))

    def compute_detail_logits(self, codes: Tensor, feature_grid: Tensor) -> Tensor:
        """Return what the refiner adds to the decoder's logits."""
        assert self.refiner is not None
        return self._crop(self.refiner(codes, feature_grid))

    def _crop(self, padded_logits: Tensor) -> Tensor:
        return padded_logits[:, :, : self.image_height, : self.image_width]


class _ResidualBlock(nn.Module):
    """Two 3 × 3 convolutions with a skip connection. The second starts with zero weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        output_layer = nn.Conv2d(width, width, 3, padding=1)
        nn.init.zeros_(output_layer.weight)
        self.layers = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), output_layer)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)


class _Refiner(nn.Module):
    """A second decoder, for detail. It upsamples by factors of two, which leaves no seams between the patches."""

    def __init__(
        self, grid_shape: tuple[int, int], cell_size: int, image_channels: int, code_count: int, width: int, depth: int
    ) -> None:
        super().__init__()
        self.grid_shape = grid_shape
        self.norms = nn.ModuleList([nn.LayerNorm(code_count), nn.GroupNorm(1, width)])
        self.expand = nn.Sequential(
            nn.Linear(code_count, REFINER_HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(REFINER_HIDDEN_SIZE, math.prod(grid_shape) * width),
        )
        # A residual branch with one convolution, where a `_ResidualBlock` has two.
        self.mix = nn.Sequential(nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))

        layers: list[nn.Module] = [nn.SiLU(), nn.Conv2d(width, width, 3, padding=1), nn.SiLU()]
        layers += [_ResidualBlock(width) for _ in range(depth)]
        upsampled_width = max(MIN_REFINER_WIDTH, width // 2)
        input_width = width
        for _ in range(int(math.log2(cell_size)) - 1):  # The pixel shuffle below is the last doubling.
            layers += [nn.ConvTranspose2d(input_width, upsampled_width, 4, stride=2, padding=1), nn.SiLU()]
            layers += [nn.Conv2d(upsampled_width, upsampled_width, 3, padding=1), nn.SiLU()]
            input_width = upsampled_width

        output_layer = nn.Conv2d(input_width, 4 * image_channels, 3, padding=1)
        for parameter in output_layer.parameters():
            nn.init.zeros_(parameter)
        self.layers = nn.Sequential(*layers, output_layer, nn.PixelShuffle(2))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, codes: Tensor, feature_grid: Tensor) -> Tensor:
        code_norm, grid_norm = self.norms
        code_features = _unflatten_grid(self.expand(code_norm(codes)), self.grid_shape)
        features = grid_norm(feature_grid) + code_features
        return self.layers(features + self.mix(features))


def _unflatten_grid(features: Tensor, grid_shape: tuple[int, int]) -> Tensor:
    """View rows of `features` as channels-last feature maps of shape `(n, channels, *grid_shape)`."""
    return features.unflatten(1, (*grid_shape, -1)).permute(0, 3, 1, 2)
