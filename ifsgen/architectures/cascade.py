"""`cascade`, the default model."""

from ifsgen.architectures.base import Architecture


class CascadeArchitecture(Architecture):
    """The layers that `model.layers` lists: by default, a noise injection followed by a mixture of experts."""

    is_layer = False

    @classmethod
    def get_default_layers(cls, name: str) -> list[str]:
        return ["mixing", "moe"]
