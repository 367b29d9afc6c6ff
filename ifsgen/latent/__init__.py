"""Latent spaces: the coordinates in which an IFS is trained and sampled. Users choose one with `space=`.

A space maps a row of data to a latent vector in two steps, and back again:

    row ⇄ codes (specific to the space) ⇄ latents (the whitened codes)

Read the modules in this order:

- `space`: the base class `Space`, which users subclass.
- `points`: the simplest space, in which a row is its own codes.
- `whitening` and `principal_whitening`: the second step, for few and for many codes.
- `encoded_dataset`: fitting a space to a dataset, and storing the result in a run directory.
- `autoencoder/`: the spaces of images.
- `table/`: the space of tables with categories, dates and missing values.
"""

from ifsgen.latent.autoencoder import AutoencoderSpace, PretrainedSpace
from ifsgen.latent.points import PointSpace
from ifsgen.latent.space import Space
from ifsgen.latent.table import TableSpace
from ifsgen.runtime.registry import Registry

__all__ = ["SPACES", "AutoencoderSpace", "PointSpace", "PretrainedSpace", "Space", "TableSpace"]

SPACES: Registry[Space] = Registry(
    setting="space",
    kind="space",
    built_in={
        "points": PointSpace,
        "table": TableSpace,
        "autoencoder": AutoencoderSpace,
        "pretrained": PretrainedSpace,
    },
)
