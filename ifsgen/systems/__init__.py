"""Network blocks as stochastic iterated function systems (IFS), with their contraction certificates.

`docs/theory.md` derives the formulas. `ifsgen.architectures` builds these blocks from the `model` settings.
Read the modules in this order:

- The contract: `block` (`Block`, which every architecture extends), `certificate`, and `mixture` (`MixtureBlock`).
- Single blocks: `moe` with its `experts`, `selectors` and `custom` modules; `resnet`; `transformer`.
- Composition: `cascade` applies blocks in sequence. Its first layer is usually `noise_injection`, whose certificate
  (`gaussian_noise`) also covers the deep `residual_networks`.
- Wrappers: `deterministic` takes a block's mean step, and `principal_subspace` extends a block to wide states.
- Running chains: `sampling`, `dynamics` (diagnostics without a certificate), and `words` (faster affine chains).
- Utilities: `affine` (affine maps as arrays), `contexts` (states of several points), `norms`, `stored_names`, and
  `shape` (the data statistics on which an architecture's defaults depend).
"""

from ifsgen.systems.block import Block, Step
from ifsgen.systems.cascade import Cascade, get_component_labels, get_last_layer, sample_last_layer_inputs
from ifsgen.systems.certificate import Certificate, NoBoundError
from ifsgen.systems.custom import ModuleExperts, ModuleGate
from ifsgen.systems.deterministic import Deterministic
from ifsgen.systems.experts import Experts, MlpExperts
from ifsgen.systems.mixture import MixtureBlock, count_components, get_component_logits
from ifsgen.systems.moe import MixtureOfExperts
from ifsgen.systems.noise_injection import NoiseInjection
from ifsgen.systems.principal_subspace import PrincipalSubspaceBlock
from ifsgen.systems.residual_networks import DeepResNet, DeepTransformer, ResidualNetwork
from ifsgen.systems.resnet import ResNet, SoftplusResNet
from ifsgen.systems.selectors import ConstantGate, Gate, LinearGate
from ifsgen.systems.shape import Shape
from ifsgen.systems.transformer import Transformer

__all__ = [
    "Block",
    "Cascade",
    "Certificate",
    "ConstantGate",
    "DeepResNet",
    "DeepTransformer",
    "Deterministic",
    "Experts",
    "Gate",
    "LinearGate",
    "MixtureBlock",
    "MixtureOfExperts",
    "MlpExperts",
    "ModuleExperts",
    "ModuleGate",
    "NoBoundError",
    "NoiseInjection",
    "PrincipalSubspaceBlock",
    "ResNet",
    "ResidualNetwork",
    "Shape",
    "SoftplusResNet",
    "Step",
    "Transformer",
    "count_components",
    "get_component_labels",
    "get_component_logits",
    "get_last_layer",
    "sample_last_layer_inputs",
]
