"""A trained model: the IFS, its latent space, and its encoded training data."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ifsgen.api.source import load_encoded_dataset
from ifsgen.architectures import build_block
from ifsgen.config import Config, ReportConfig, parse_config, validate_type
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.bounds.model_error import Bound
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.latent.space import is_image_shape
from ifsgen.modalities import Modality, find_run_modality
from ifsgen.modalities.assessment import suppress_convergence_warning
from ifsgen.modalities.base import format_bound_key
from ifsgen.runtime.devices import select_device
from ifsgen.runtime.memory import require_memory, translate_memory_errors
from ifsgen.runtime.seeding import seed_default_generator
from ifsgen.runtime.storage import MODEL_FILE, RunDirectory, RunRecord
from ifsgen.sampling import Given, Sampler, WeightCache
from ifsgen.systems import Block, Certificate
from ifsgen.systems.dynamics import Dynamics

if TYPE_CHECKING:
    from PIL.Image import Image

    from ifsgen.constructor import AffineSystem

TRAINING_MEMORY_FACTOR = 5  # the weights, their gradients, the optimizer's state and temporary copies


@dataclass(repr=False, eq=False)
class Model:
    """The result of `ifsgen.fit` and `ifsgen.load`.

    Attributes:
        system: The IFS, an `nn.Module` on whitened latents.
        data: The latent space, with the encoded training and held-out rows. If a loaded run does not store them,
            their first use reads its source again.
        config: The settings of the run, with every automatic value resolved.
        device: The device of `system`.
        history: The rows of `metrics.jsonl`.
        notes: The notes from reading the data and from training, which the report shows.

    >>> import ifsgen
    >>> points = np.random.default_rng(0).random((400, 2))
    >>> model = ifsgen.fit(points, train={"steps": 5})
    >>> model.certificate.certified
    True
    """

    system: Block
    data: EncodedDataset
    config: Config
    device: torch.device
    history: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _cache: WeightCache = field(default_factory=WeightCache, init=False)

    def __repr__(self) -> str:
        certificate = self.certificate
        status = f"constant={certificate.constant:.4g}" if certificate.certified else "uncertified"
        return f"Model({self.config.model.name}, dim={self.system.dim}, {status})"

    @property
    def modality(self) -> Modality:
        """The kind of data: the object that converts, writes, plots and evaluates the samples."""
        return find_run_modality(self.data)

    @property
    def sampler(self) -> Sampler:
        """The lower-level interface to the chains, which also gives latent samples."""
        return Sampler(self.system, self.data, self.config, self.device, self.modality.has_columns, self._cache)

    @property
    def certificate(self) -> Certificate:
        """The proved contraction constant, or the reason why there is none."""
        return self.sampler.certificate

    @property
    def dynamics(self) -> Dynamics:
        """Estimates from pilot chains: whether they converge and forget their initial state, and how fast."""
        return self.sampler.dynamics

    @property
    def record(self) -> RunRecord:
        """The section `record` of `config.yaml`."""
        return RunRecord(self.data.metadata["merged_duplicates"], self.notes)

    @property
    def labels(self) -> list[Any] | None:
        """The distinct labels of the training data, if it had any."""
        label_summary = self.data.label_summary
        return None if label_summary is None else list(label_summary.names)

    def burn_in(self, tolerance: float | None = None, steps: int | None = None) -> int:
        """Compute the number of steps that a chain takes before its state is a sample.

        A certified model takes as many as its certificate requires for `tolerance`. Any other model takes as many as
        its pilot chains needed to converge.

        Args:
            tolerance: The Wasserstein distance to the attractor that may remain, in whitened units per axis.
            steps: A number of steps to use instead.
        """
        return self.sampler.compute_burn_in(tolerance, steps)

    def sample(self, n: int, seed: int | None = None, *, given: Given = None, **burn_in: Any) -> Any:
        """Draw samples in the format of the training data, from chains that start from noise.

        Args:
            n: The number of samples.
            seed: The same seed gives the same samples. Without one, each call draws new samples.
            given: Values that every sample must have: a label, as in `{"label": 7}`, or values of columns, as in
                `{"sex": "Male", "age": [30, 31]}`.
            burn_in: `steps=` or `tolerance=`, as for `burn_in`.

        Returns:
            A DataFrame for a table with named columns, float64 points of shape `(n, D)` in the data's units, or uint8
            images of shape `(n, H, W, C)`.

        >>> import ifsgen
        >>> model = ifsgen.fit(np.random.default_rng(0).random((400, 2)), train={"steps": 5})
        >>> model.sample(3).shape
        (3, 2)
        >>> np.array_equal(model.sample(3, seed=1), model.sample(3, seed=1))
        True
        """
        if hasattr(n, "__index__"):  # the sampler rejects any other `n`
            row_shape = self.data.space.shape
            dtype = np.dtype(np.uint8 if is_image_shape(row_shape) else np.float64)
            required_bytes = 2 * n * math.prod(row_shape) * dtype.itemsize  # the chunks and their concatenation
            require_memory(required_bytes, f"{n:,} samples", "use model.chunks(n)", torch.device("cpu"))
        return self.modality.from_rows(self.sampler.sample_array(n, seed, given=given, **burn_in), self.data)

    def chunks(self, n: int, seed: int | None = None, *, given: Given = None, **burn_in: Any) -> Iterator[Any]:
        """Yield the rows of `sample`, with the same arguments, in chunks. Memory use does not grow with `n`.

        >>> import ifsgen
        >>> model = ifsgen.fit(np.random.default_rng(0).random((400, 2)), train={"steps": 5})
        >>> sum(len(chunk) for chunk in model.chunks(100_000))
        100000
        """
        modality = self.modality
        return (modality.from_rows(rows, self.data) for rows in self.number_chunks(n, seed, given=given, **burn_in))

    def number_chunks(self, n: int, seed: int | None = None, **options: Any) -> Iterator[np.ndarray]:
        """Yield the chunks of `chunks` as numeric arrays, in the encoding of `numbers`."""
        return self.sampler.iter_array_chunks(n, seed, **options)

    def encode(self, data: Any) -> np.ndarray:
        """Encode `data` to the latents on which the IFS acts.

        In a table, a value that samples never have, such as a rare category, is encoded as one that they do have.

        Args:
            data: Points of shape `(N, D)` or images of shape `(N, H, W, C)`, as for `ifsgen.fit`. The columns of a
                DataFrame are matched by name.

        Returns:
            A float32 array of shape `(N, dim)`.

        Raises:
            IfsgenError: If `decode` could not restore the points, because they leave the subspace of the training data.

        >>> import ifsgen
        >>> points = np.random.default_rng(0).random((400, 2))
        >>> model = ifsgen.fit(points, train={"steps": 5})
        >>> np.allclose(model.decode(model.encode(points)), points, atol=1e-6)
        True
        """
        modality = self.modality
        return modality.encode_rows(modality.to_rows(data, self.data), self.data.space)

    def decode(self, latents: Any) -> Any:
        """Decode an array or a tensor of shape `(N, dim)` to rows like those of `sample`."""
        return self.modality.from_rows(self.numbers(latents), self.data)

    def numbers(self, latents: Any) -> np.ndarray:
        """Decode `latents` to a numeric array. A category is the index of its level, and a date is in seconds."""
        return self.sampler.decode(latents)

    def bound(self, held_out: Any = None, **settings: Any) -> Bound:
        """Compute the bounds on the model's error, which `docs/bounds.md` explains. The run's seed determines them.

        Without arguments, a loaded model returns the bounds that it was saved with, and needs no data.

        Args:
            held_out: Independent rows that the model was not trained on, as for `encode`. The default is the run's
                own held-out split.
            settings: `block`, `blocks`, `order` and `confidence` replace the run's `report.*`.

        Returns:
            The values of `bound.json`. `best` is the smallest Wasserstein upper bound, in latent units.

        >>> import ifsgen
        >>> model = ifsgen.fit(np.random.default_rng(0).random((400, 2)), train={"steps": 5})
        >>> bound = model.bound(confidence=0.99)
        >>> bound.lower < bound.best, bound.kernel.estimate < bound.kernel.bound, list(bound.columns)
        (True, True, ['x0', 'x1'])
        """
        for key in ("features", "show_data"):
            if key in settings:
                raise IfsgenError(f"{key} is a setting of the report, not of the bound; remove it.")
        config = parse_config(ReportConfig, asdict(self.config.report) | settings)
        if held_out is None:
            return self.modality.get_split_bounds(self.sampler, config)
        return self.modality.compute_bounds(self.sampler, config, held_out)

    def affine_system(self) -> "AffineSystem":
        """Return the maps of an affine model in the data's units, for `ifsgen.constructor` or for `.save("x.ifs")`."""
        return self.modality.build_affine_system(self.sampler)

    def render(self, window: Any = None, size: Any = None) -> "Image":
        """Render the attractor of an affine model in the plane, white on black, with full detail at any zoom.

        Args:
            window: `[x0, y0, x1, y1]` in the data's units. The default is the frame of a fractal image, or else the
                whole attractor.
            size: A width, or `[width, height]`. By default the longer side is that of a fractal image, or else 1,024.
        """
        return self.modality.render_attractor(self.sampler, window, size)

    def save(self, path: str | Path, *, store_data: bool = False) -> None:
        """Write a run directory at `path`, which must be new or empty.

        Args:
            path: The run directory.
            store_data: Whether to store the encoded rows, from which the data can be recovered. Otherwise the bounds
                are computed now, and are stored instead.
        """
        if store_data:
            self.data.load_rows()
        config = replace(self.config, data=replace(self.config.data, store=store_data))
        run_directory = RunDirectory(path)
        with run_directory.create_run(config):
            run_directory.write_config(config, self.record)
            self.data.save(run_directory, store_rows=store_data)
            run_directory.write_metrics(self.history)
            run_directory.write_tensors(MODEL_FILE, self.system.state_dict())
            if not store_data:
                self.write_bounds(run_directory)

    def write_bounds(self, run_directory: RunDirectory) -> None:
        """Add the bounds to the header of `model.safetensors`, so that one checksum ties them to the weights."""
        try:
            with translate_memory_errors(), suppress_convergence_warning():
                bound = self.bound()
        except IfsgenError:
            return  # Some models have no bounds, and `bound` then gives the reason.
        info = {"key": format_bound_key(self.config.report), "bound": asdict(bound)}
        run_directory.write_tensors(MODEL_FILE, self.system.state_dict(), info)


def build_system(config: Config, dim: int, device: torch.device) -> Block:
    """Build the untrained system of a resolved `config` for latents of dimension `dim`, from the run's seed."""
    with seed_default_generator(config.seed, "model"):
        system = build_block(config.model, dim)
    weight_bytes = sum(tensor.nbytes for tensor in system.state_dict().values())
    require_memory(TRAINING_MEMORY_FACTOR * weight_bytes, "this model", "choose a smaller one, or device=cpu", device)
    return system.to(device)


def load(path: str | Path, device: str = "auto", *, data: Any = None, labels: Any = None) -> Model:
    """Load the model in a run directory. The certificate is recomputed.

    No code from the directory is executed, and the data source that it names is not read.

    Args:
        path: The run directory.
        device: `auto`, `cpu` or `cuda`.
        data: The training data, as it was passed to `ifsgen.fit`, or the new path of a source that has moved. Reports
            and checks need it if the run neither stores its data nor can read it again. Its hash is verified.
        labels: The `labels` that were passed to `ifsgen.fit`, for a model whose nearest training rows decide a label.
    """
    run_directory = RunDirectory(path)
    torch_device = select_device(device)
    config = run_directory.read_config()
    weights, info = run_directory.read_tensors(MODEL_FILE)
    encoded_data = load_encoded_dataset(run_directory, config, torch_device, data, labels)
    notes = run_directory.read_record().notes or encoded_data.metadata["notes"]

    with run_directory.guard_read(MODEL_FILE):
        system = build_system(config, encoded_data.space.dim, torch_device)
        system.load_state_dict(weights)
        model = Model(system.eval(), encoded_data, config, torch_device, run_directory.read_metrics(), notes)
        if info is not None:
            model.sampler.cache.get_or_compute(system, info["key"], lambda: validate_type(Bound, info["bound"]))
    return model
