"""The default space of images, whose codes are those of an autoencoder that is trained on the data."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ifsgen.errors import IfsgenError
from ifsgen.latent.autoencoder.hub import HubError, translate_hub_errors
from ifsgen.latent.autoencoder.network import Autoencoder, images_to_tensor, tensor_to_images
from ifsgen.latent.autoencoder.perceptual_refinement import FEATURE_MODEL_ID, SharpeningStage, load_feature_network
from ifsgen.latent.autoencoder.reconstruction import SIDE_PER_SHIFT_PIXEL, AutoencoderStage
from ifsgen.latent.space import Space, is_image_shape
from ifsgen.runtime.distributed import is_true_on_any_rank
from ifsgen.runtime.loop import Session, read_checkpoint_stage_name, train_stage
from ifsgen.runtime.memory import require_memory
from ifsgen.runtime.seeding import seed_default_generator

MAX_UNAUGMENTED_EPOCHS = 8  # Training sees an image unaltered this many times on average, and otherwise augmented.
SHARPENING_LEARNING_RATE_RATIO = 0.4  # of the first stage's learning rate
MIN_SHARPENING_BATCH_SIZE = 4  # two halves of two images
BASE_SHARPENING_BATCH_SIZE = 64


class AutoencoderSpace(Space):
    """Images as the codes of a convolutional autoencoder. Users set the options as `autoencoder.*`.

    Args:
        shape: The images' `(height, width, channels)`.
        device: The device of the network.
        latent: The number of codes.
        width: The number of channels of the convolutions.
        steps: The number of steps of the reconstruction stage.
        batch: Its batch size.
        rate: Its learning rate.
        depth: The number of residual blocks at each resolution.
        sharpen: The number of steps of the sharpening stage, or 0 to skip it.
    """

    max_whitening_rows = 20_000

    def __init__(
        self,
        shape: Sequence[int],
        device: torch.device,
        *,
        latent: int,
        width: int,
        steps: int,
        batch: int,
        rate: float,
        depth: int,
        sharpen: int,
    ) -> None:
        super().__init__(shape, device)
        if not is_image_shape(shape):
            raise IfsgenError("space=autoencoder takes images and this data is points; remove it.")
        self.code_count = latent
        self.width = width
        self.depth = depth
        self.reconstruction_steps = steps
        self.sharpening_steps = sharpen
        self.batch_size = batch
        self.learning_rate = rate

    def learn(self, values: np.ndarray, rows: np.ndarray, session: Session) -> None:
        require_memory(
            self._estimate_batch_bytes(), "this autoencoder batch", "lower autoencoder.batch or data.size", self.device
        )
        self._create_network(session.seed)

        # A checkpoint of the sharpening stage holds the whole network, so the first stage is not repeated.
        resumes_sharpening = read_checkpoint_stage_name(session) == SharpeningStage.name
        feature_network = None
        if self.sharpening_steps > 0:  # The download comes first, so that its failure is reported before any training.
            feature_network = self._try_load_feature_network(session, is_required=resumes_sharpening)

        if not resumes_sharpening:
            self._train_reconstruction(values, rows, session)
        if feature_network is not None:
            self._train_refiner(feature_network, values, rows, session)

    def to_codes(self, values: np.ndarray) -> np.ndarray:
        return self.network.encode(images_to_tensor(values, self.device)).cpu().numpy()

    def from_codes(self, codes: Tensor) -> np.ndarray:
        return tensor_to_images(self.network.decode_logits(codes.to(self.device, torch.float32)).sigmoid_())

    def state(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def restore(self, state: dict[str, Tensor]) -> None:
        self._create_network(seed=0)
        if any(key.startswith("refiner.") for key in state):
            self._add_refiner(seed=0)
        self.network.load_state_dict(state)

    @property
    def description(self) -> str:
        return f"the autoencoder's {self._describe_whitening()} latents"

    @property
    def is_sharpened(self) -> bool:
        """Whether the fitted decoder has a refiner. It has none if the sharpening stage was disabled or skipped."""
        return self.network.refiner is not None

    def _estimate_batch_bytes(self) -> int:
        """Estimate the memory for the float32 activations of one training batch."""
        image_height, image_width, image_channels = self.shape
        activations_per_pixel = 8 * image_channels + self.width * (1 + self.depth)
        return 4 * self.batch_size * image_height * image_width * activations_per_pixel

    def _create_network(self, seed: int) -> None:
        with seed_default_generator(seed, "autoencoder"):
            self.network = Autoencoder(self.shape, self.code_count, self.width, self.depth).to(self.device)

    def _add_refiner(self, seed: int) -> None:
        with seed_default_generator(seed, "refiner"):
            self.network.add_refiner()

    def _train_reconstruction(self, images: np.ndarray, rows: np.ndarray, session: Session) -> None:
        if min(self.shape[:2]) >= SIDE_PER_SHIFT_PIXEL:
            unaugmented_fraction = MAX_UNAUGMENTED_EPOCHS * len(rows) / (self.reconstruction_steps * self.batch_size)
            augmented_fraction = max(0, 1 - unaugmented_fraction)
        else:  # A shift of even one pixel would distort such small images too much.
            augmented_fraction = 0
        stage = AutoencoderStage(self.network, images, rows, self.batch_size, self.learning_rate, augmented_fraction)
        train_stage(stage, session, self.reconstruction_steps)

    def _train_refiner(
        self, feature_network: nn.Module, images: np.ndarray, rows: np.ndarray, session: Session
    ) -> None:
        self._add_refiner(session.seed)
        # An image costs more in this stage, so the batch is limited to the base size or a quarter of the first stage's.
        max_batch_size = max(BASE_SHARPENING_BATCH_SIZE, self.batch_size // 4)
        batch_size = max(MIN_SHARPENING_BATCH_SIZE, min(self.batch_size, max_batch_size))
        learning_rate = SHARPENING_LEARNING_RATE_RATIO * self.learning_rate
        stage = SharpeningStage(self.network, feature_network, images, rows, batch_size, learning_rate)
        train_stage(stage, session, self.sharpening_steps)

    def _try_load_feature_network(self, session: Session, is_required: bool) -> nn.Module | None:
        """Return the pretrained feature network. If any rank fails to load it, emit a note and return None.

        Raises:
            IfsgenError: If loading fails and the network `is_required`.
        """
        network = None
        reason = "in another process"
        remedy = "check the network connection"
        try:
            with translate_hub_errors(FEATURE_MODEL_ID, remedy):
                network = load_feature_network(self.device)
        except HubError as error:
            reason = error.reason
        if not is_true_on_any_rank(network is None):
            return network

        cause = f"{FEATURE_MODEL_ID} could not be fetched from Hugging Face ({reason})"
        if is_required:
            raise IfsgenError(f"{cause}, and this run was sharpening with it; {remedy}, and resume again.")
        session.emit_note(f"{cause}, so the decoder is not sharpened and the samples will be blurred.")
        return None
