"""The spaces of images, whose codes are those of an autoencoder.

Read the modules in this order:

- `space`: `AutoencoderSpace`, which trains ifsgen's own autoencoder in two stages.
- `network`: that autoencoder, and the conversions between images and tensors.
- `reconstruction`: the first stage, which trains the encoder and the decoder on a pixel loss.
- `perceptual_refinement`: the optional second stage (`autoencoder.sharpen`), which adds detail to decoded images.
- `pretrained`: the spaces of autoencoders that were trained elsewhere.
"""

from ifsgen.latent.autoencoder.pretrained import PretrainedSpace
from ifsgen.latent.autoencoder.space import AutoencoderSpace

__all__ = ["AutoencoderSpace", "PretrainedSpace"]
