"""Sampling from a trained system, in the latent space and in the data space.

`sampler` defines `Sampler`, which `ifsgen.Model` and the modalities build on. `conditions` implements conditional
sampling (`given=`), and `labels` the part of it that concerns class labels. The Markov chains themselves are in
`ifsgen.systems.sampling`.
"""

from ifsgen.sampling.sampler import Given, Sampler, WeightCache, resolve_seed

__all__ = ["Given", "Sampler", "WeightCache", "resolve_seed"]
