"""What training did that its settings do not say: the final values for `config.yaml`, and the notes about them."""

from dataclasses import replace

import numpy as np

from ifsgen.config import ComponentConfig, Config
from ifsgen.latent import Space
from ifsgen.latent.autoencoder.space import AutoencoderSpace
from ifsgen.runtime.loop import Session
from ifsgen.systems import Block, Cascade, Deterministic, NoiseInjection
from ifsgen.systems.custom import ModuleExperts, ModuleGate
from ifsgen.training import CollageStage


def record_skipped_sharpening(config: Config, space: Space) -> Config:
    """Return `config` with `autoencoder.sharpen=0` if the fitted `space` has skipped that stage."""
    if not isinstance(space, AutoencoderSpace) or space.is_sharpened:
        return config
    return replace(config, autoencoder=replace(config.autoencoder, sharpen=0))


def record_final_memory(config: Config, system: Block, session: Session) -> Config:
    """Return the resolved `config` with the `memory` that each noise layer has, and emit a note for each that fell."""
    block = system.get_core()
    if isinstance(block, Deterministic):
        block = block.block
    if "layers" not in config.model:
        return replace(config, model=_record_layer_memory(config.model, block, config, session))

    assert isinstance(block, Cascade)
    layers = [
        _record_layer_memory(ComponentConfig.from_value(options), layer, config, session)
        for options, layer in zip(config.model["layers"], block.layers, strict=True)
    ]
    return replace(config, model=config.model | {"layers": layers})


def note_rescaled_modules(stage: CollageStage, config: Config, session: Session) -> None:
    """Emit a note for each of the user's own modules that the projection has rescaled."""
    purpose = (
        f"to meet contraction.target={config.contraction.target}; contraction.mode=penalty or none rescales nothing."
    )
    for module in stage.block.modules():
        if isinstance(module, ModuleExperts | ModuleGate) and float(module.gain) != 1:
            gain = float(module.gain)
            session.emit_note(f"the input of the modules in {type(module).__name__} is scaled by {gain:.3g} {purpose}")
    for class_name in sorted(stage.contraction.rescaled_class_names):
        session.emit_note(f"the weights of {class_name} were rescaled by its shrink method {purpose}")


def _record_layer_memory(options: ComponentConfig, layer: object, config: Config, session: Session) -> ComponentConfig:
    if not isinstance(layer, NoiseInjection) or "memory" not in options:
        return options
    final_memory = np.float32(layer.get_autoregressive_coefficient())
    if final_memory == np.float32(options["memory"]):
        return options
    session.emit_note(
        f"model.memory fell from {options['memory']:.4g} to {final_memory:.4g} "
        f"to meet contraction.target={config.contraction.target}."
    )
    return options | {"memory": float(str(final_memory))}  # the shortest decimal that gives this float32
