"""Architectures by name. To add a built-in one, write its module and list it here."""

from collections.abc import Mapping
from typing import Any, cast

from ifsgen.architectures import cascade, deep_networks, mixtures, noise_injection, resnets, transformer
from ifsgen.architectures.base import Architecture, ModelContext
from ifsgen.architectures.functions import FunctionArchitecture
from ifsgen.config import ComponentConfig
from ifsgen.runtime.registry import Registry

ARCHITECTURES: Registry[Architecture] = Registry(
    "model",
    "architecture",
    {
        "cascade": cascade.CascadeArchitecture,
        "moe": mixtures.MoeArchitecture,
        "affine": mixtures.AffineArchitecture,
        "gated_moe": mixtures.GatedMoeArchitecture,
        "mixing": noise_injection.NoiseInjectionArchitecture,
        "resnet": resnets.ResNetArchitecture,
        "resnet_softplus": resnets.SoftplusResNetArchitecture,
        "transformer": transformer.TransformerArchitecture,
        "resnet_stream": deep_networks.DeepResNetArchitecture,
        "softplus_stream": deep_networks.DeepSoftplusArchitecture,
        "transformer_stream": deep_networks.DeepTransformerArchitecture,
    },
    reserved=(),
)


def get_architecture(name: str) -> type[Architecture]:
    """Return the class that is registered as `name`, or raise `IfsgenError`."""
    return cast(type[Architecture], ARCHITECTURES[name])


def get_option_names(name: str, context: ModelContext) -> set[str]:
    """Return the names of the options of the architecture `name`."""
    architecture = get_architecture(name)
    if issubclass(architecture, FunctionArchitecture):
        return set(architecture.get_default_options(context))
    return set(ARCHITECTURES.get_option_defaults(name))


def resolve_layer(layer: ComponentConfig, default_options: Mapping[str, Any]) -> ComponentConfig:
    """Return `layer` with its missing options filled in, and all options validated where they declare a type."""
    if issubclass(get_architecture(layer.name), FunctionArchitecture):
        return ComponentConfig({**default_options, **layer})
    return ARCHITECTURES.resolve_options(layer, default_options)


def create_layer(layer: ComponentConfig) -> Architecture:
    """Return the architecture that holds the options of a resolved `layer`."""
    return get_architecture(layer.name)(**resolve_layer(layer, {}).options)
