"""Architectures: what `model=` names. Each one owns its options, its layers and its default training recipe.

`ifsgen.systems` holds the blocks, which are the mathematics. An architecture tells how to size, build and train one
for a given data set. Read the modules in this order:

1. `base` defines `Architecture`, and the `ModelContext` and `Recipe` that it works with.
2. `noise_injection`, `mixtures`, `deep_networks`, `resnets`, `transformer` and `cascade` are the built-in
   architectures. `functions` adapts a user's build function, and `registry` lists them all by name.
3. `statistics` measures the data. `model_config` and `training_config` merge the architectures' defaults with the
   user's settings, and `building` turns the result into a block.

A resolved config spells out every name and option. A saved run is therefore rebuilt identically whatever the defaults
become, and resolving it again changes nothing.
"""

from ifsgen.architectures.base import Architecture, Budget, ModelContext, Recipe
from ifsgen.architectures.building import build_block
from ifsgen.architectures.cascade import CascadeArchitecture
from ifsgen.architectures.deep_networks import (
    DeepResNetArchitecture,
    DeepSoftplusArchitecture,
    DeepTransformerArchitecture,
)
from ifsgen.architectures.functions import create_function_architecture
from ifsgen.architectures.mixtures import AffineArchitecture, GatedMoeArchitecture, MoeArchitecture
from ifsgen.architectures.model_config import resolve_model_config
from ifsgen.architectures.noise_injection import NoiseInjectionArchitecture
from ifsgen.architectures.registry import ARCHITECTURES
from ifsgen.architectures.resnets import ResNetArchitecture, SoftplusResNetArchitecture
from ifsgen.architectures.statistics import compute_data_statistics, resolve_principal_subspace
from ifsgen.architectures.training_config import resolve_training_config
from ifsgen.architectures.transformer import TransformerArchitecture

__all__ = [
    "ARCHITECTURES",
    "AffineArchitecture",
    "Architecture",
    "Budget",
    "CascadeArchitecture",
    "DeepResNetArchitecture",
    "DeepSoftplusArchitecture",
    "DeepTransformerArchitecture",
    "GatedMoeArchitecture",
    "ModelContext",
    "MoeArchitecture",
    "NoiseInjectionArchitecture",
    "Recipe",
    "ResNetArchitecture",
    "SoftplusResNetArchitecture",
    "TransformerArchitecture",
    "build_block",
    "compute_data_statistics",
    "create_function_architecture",
    "resolve_model_config",
    "resolve_principal_subspace",
    "resolve_training_config",
]
