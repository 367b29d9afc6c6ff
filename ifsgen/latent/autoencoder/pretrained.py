"""Spaces of autoencoders that were trained elsewhere: a diffusers model, or any object with `encode` and `decode`."""

import hashlib
import json
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ifsgen.errors import IfsgenError
from ifsgen.latent.autoencoder.hub import translate_hub_errors
from ifsgen.latent.autoencoder.network import images_to_tensor, tensor_to_images
from ifsgen.latent.space import Space, is_image_shape
from ifsgen.runtime.devices import get_chunk_size
from ifsgen.runtime.loop import Session

MAX_CODE_COUNT = 4096  # for one image; the same limit as on the dimension of points
CPU_CHUNK_PIXELS = 2**15  # A large autoencoder has some thousand activations for each pixel.
PROBE_RELATIVE_TOLERANCE = 0.02  # allows for the rounding of another device or dtype
# A run stores one of these class names and plain settings for it, so loading a run cannot choose what code runs.
DIFFUSERS_CLASS_NAMES = ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC")


class ExternalAutoencoderSpace(Space):
    """Images as the codes of `network`, which is any object with the methods `encode` and `decode`.

    `encode` takes float32 pixels in [0, 1], of shape `(n, channels, height, width)` and on the run's device. It returns
    a tensor of any shape `(n, ...)`. `decode` takes such a tensor and returns the pixels.

    The run does not store the network. It stores the network's output for a fixed probe image, so that a different
    network is detected when the run is loaded.
    """

    max_whitening_rows = 20_000
    network: Any

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        super().__init__(shape, device)
        if not is_image_shape(shape):
            raise IfsgenError("an autoencoder takes images and this data is points; remove it.")
        self._code_cache: dict[bytes, np.ndarray] = {}  # by the hash of a chunk of images; each entry is read once
        self._is_caching = False

    def learn(self, values: np.ndarray, rows: np.ndarray, session: Session) -> None:
        self.probe_output = self._probe_network()

    def fit_whitening(self, values: np.ndarray, rows: np.ndarray) -> None:
        # This encodes the training rows, which `encode` needs again next. The network is slow, so the codes are cached.
        self._is_caching = True
        super().fit_whitening(values, rows)
        self._is_caching = False

    def to_codes(self, values: np.ndarray) -> np.ndarray:
        cache_key = hashlib.sha256(values.tobytes()).digest()
        codes = self._code_cache.pop(cache_key, None)
        if codes is None:
            pixels = images_to_tensor(values, self.device).contiguous()
            codes = self._run_in_batches(self.network.encode, pixels).flatten(1).cpu().numpy()
        if self._is_caching:
            self._code_cache[cache_key] = codes
        return codes

    def from_codes(self, codes: Tensor) -> np.ndarray:
        network_codes = codes.to(self.device, self.code_dtype).view(-1, *self.code_shape)
        return tensor_to_images(self._run_in_batches(self.network.decode, network_codes).clamp(0, 1))

    def state(self) -> dict[str, Tensor]:
        return {"probe": self.probe_output}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.probe_output = state["probe"]
        actual_output = self._probe_network()
        is_same_network = (
            actual_output.shape == self.probe_output.shape
            and (actual_output - self.probe_output).norm() <= PROBE_RELATIVE_TOLERANCE * self.probe_output.norm()
        )
        if not is_same_network:
            raise IfsgenError("this autoencoder is not the one that the run was trained with; register that one.")

    @property
    def description(self) -> str:
        return f"the autoencoder's {self._describe_whitening()} latents"

    @torch.no_grad()
    def _probe_network(self) -> Tensor:
        """Validate the network on the probe image, and record the shape and the dtype of its codes.

        Returns:
            The codes and the reconstruction of the probe image, flattened and concatenated.
        """
        if isinstance(self.network, nn.Module):
            self.network.eval().to(self.device)
        probe_image = self._create_probe_image()

        codes = self.network.encode(probe_image)
        if not (torch.is_tensor(codes) and len(codes) == 1):
            raise IfsgenError("the autoencoder's encode must return a tensor with one row for each image; wrap it.")
        if codes.numel() > MAX_CODE_COUNT:
            raise IfsgenError(
                f"these images have {codes.numel():,} latents each and the limit is {MAX_CODE_COUNT:,}; "
                "lower data.size."
            )
        self.code_shape = codes.shape[1:]
        self.code_dtype = codes.dtype

        reconstruction = self.network.decode(codes)
        if getattr(reconstruction, "shape", None) != probe_image.shape:
            expected_shape = ", ".join(map(str, probe_image.shape[1:]))
            raise IfsgenError(f"the autoencoder's decode must return a tensor shaped (n, {expected_shape}); wrap it.")
        return torch.cat([codes.flatten(), reconstruction.flatten()]).float().cpu()

    def _create_probe_image(self) -> Tensor:
        """Return a batch of one sawtooth image, which does not depend on the data."""
        height, width, channels = self.shape
        ramp = torch.linspace(0, 7, height * width * channels, device=self.device)
        return ramp.frac().view(1, channels, height, width)

    def _run_in_batches(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        height, width, _ = self.shape
        batch_size = max(1, get_chunk_size(CPU_CHUNK_PIXELS, self.device) // (height * width))
        return torch.cat([function(batch).float() for batch in inputs.split(batch_size)])


def create_autoencoder_space_class(network: Any) -> type[ExternalAutoencoderSpace]:
    """Return a space class for a user's autoencoder, which is a diffusers model or has `encode` and `decode`."""
    is_diffusers_model = type(network).__module__.startswith("diffusers.")
    adapted_network = _DiffusersAdapter(network) if is_diffusers_model else network

    class UserAutoencoderSpace(ExternalAutoencoderSpace):
        network = adapted_network

    return UserAutoencoderSpace


class PretrainedSpace(ExternalAutoencoderSpace):
    """Images as the codes of a diffusers autoencoder. The run stores its weights, and so does not need `source` again.

    Args:
        shape: The images' `(height, width, channels)`.
        device: The device of the network.
        source: A model ID on Hugging Face, or a directory that `save_pretrained` wrote.
    """

    def __init__(self, shape: Sequence[int], device: torch.device, *, source: str) -> None:
        super().__init__(shape, device)
        self.source = source

    def learn(self, values: np.ndarray, rows: np.ndarray, session: Session) -> None:
        remedy = (
            "check the network connection, and that autoencoder.pretrained is a directory or a Hugging Face name, "
            "such as stabilityai/sd-vae-ft-mse, that has config.json and safetensors weights"
        )
        with translate_hub_errors(self.source, remedy):
            settings = _import_diffusers().AutoencoderKL.load_config(self.source)
            model_class = _get_model_class(settings, self.source)
            with torch.random.fork_rng(devices=[]):
                model = model_class.from_pretrained(self.source, use_safetensors=True, low_cpu_mem_usage=False)
        self.network = _DiffusersAdapter(model)
        super().learn(values, rows, session)

    def state(self) -> dict[str, Tensor]:
        """Return the probe's output, the network's weights, and its settings as the bytes of a JSON object."""
        model = self.network.model
        settings = {key: value for key, value in model.config.items() if not key.startswith("_")}
        settings["_class_name"] = type(model).__name__
        settings_bytes = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
        return super().state() | self.network.state_dict() | {"settings": settings_bytes}

    def restore(self, state: dict[str, Tensor]) -> None:
        settings = json.loads(bytes(state["settings"].tolist()))
        model_class = _get_model_class(settings, "the run's autoencoder")
        del settings["_class_name"]
        with torch.random.fork_rng(devices=[]):
            # A model's config can have keys that its constructor rejects, which `from_config` skips.
            self.network = _DiffusersAdapter(model_class.from_config(settings))
        self.network.load_state_dict({key: tensor for key, tensor in state.items() if key not in ("probe", "settings")})
        super().restore(state)


class _DiffusersAdapter(nn.Module):
    """A diffusers model with the interface that `ExternalAutoencoderSpace` needs, for gray or color images of any size.

    `decode` returns images of the shape that `encode` last received.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.image_shape = (3, 0, 0)  # channels, height, width
        block_widths = model.config.get("block_out_channels") or model.config["encoder_block_out_channels"]
        self.stride = 2 ** (len(block_widths) - 1)

    def encode(self, pixels: Tensor) -> Tensor:
        _, channels, height, width = pixels.shape
        self.image_shape = (channels, height, width)
        model_channels = self.model.config["in_channels"]
        if channels not in (1, model_channels):
            raise IfsgenError(
                f"the pretrained autoencoder takes {model_channels} channels and these images have {channels}; "
                "save them without transparency, or remove autoencoder.pretrained."
            )

        padding = (0, -width % self.stride, 0, -height % self.stride)
        padded = F.pad(pixels.expand(-1, model_channels, -1, -1), padding, "replicate")
        output = self.model.encode((2 * padded - 1).to(self.model.dtype))  # Diffusers' pixels are in [−1, 1].
        # The first field is a distribution or the codes. Its name depends on the model's class.
        encoding = output[0]
        return encoding if torch.is_tensor(encoding) else encoding.mode()

    def decode(self, codes: Tensor) -> Tensor:
        channels, height, width = self.image_shape
        pixels = (self.model.decode(codes).sample[:, :, :height, :width] + 1) / 2
        return pixels.mean(1, keepdim=True) if channels == 1 else pixels


def _get_model_class(settings: dict[str, Any], source: str) -> Any:
    """Return the diffusers class that `settings` name, if it is one of `DIFFUSERS_CLASS_NAMES`."""
    class_name = settings.get("_class_name")
    if class_name not in DIFFUSERS_CLASS_NAMES:
        raise IfsgenError(f"{source} has the class {class_name!r}; give one of {', '.join(DIFFUSERS_CLASS_NAMES)}.")
    return getattr(_import_diffusers(), class_name)


def _import_diffusers() -> ModuleType:
    try:
        import diffusers
    except ImportError:
        raise IfsgenError("a pretrained autoencoder needs diffusers; install it with: pip install diffusers") from None
    return diffusers
