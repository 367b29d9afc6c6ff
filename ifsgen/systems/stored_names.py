"""The mapping between a module's attribute names and the keys that saved runs use for them."""

from functools import partial
from typing import Any

from torch import nn


def set_stored_names(module: nn.Module, /, **stored_names: str) -> None:
    """Make `module` save and load some of its attributes under other `state_dict` keys.

    The keys are part of the run format, so they stay fixed when an attribute is renamed.

    Args:
        module: The module that owns the attributes.
        stored_names: The key of each parameter, buffer or submodule whose attribute name differs from it.

    >>> layer = nn.Linear(1, 1)
    >>> set_stored_names(layer, bias="offset")
    >>> list(layer.state_dict())
    ['weight', 'offset']
    >>> layer.load_state_dict(layer.state_dict())
    <All keys matched successfully>
    """
    attribute_names = {stored_name: name for name, stored_name in stored_names.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, stored_names))
    module.register_load_state_dict_pre_hook(partial(_rename_keys, attribute_names))


def _rename_keys(
    new_names: dict[str, str], module: nn.Module, state_dict: dict[str, Any], prefix: str, *other_hook_arguments: Any
) -> None:
    """Rename, in place, the part of each key that directly follows the `prefix` of `module`."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        name, separator, suffix = key.removeprefix(prefix).partition(".")
        if name in new_names:
            state_dict[prefix + new_names[name] + separator + suffix] = state_dict.pop(key)
