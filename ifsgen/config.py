"""The typed settings of a run, and their validation.

A setting that is `None` is automatic: its value is chosen from the data and the model. The field names are the keys
of `config.yaml` and of the command line, and `docs/reference.md` describes each one. This module imports nothing
heavy, so that `--help` is fast.
"""

import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from ifsgen.errors import IfsgenError

# Values of `data.name` with a special meaning.
ARRAY_DATA_NAME = "array"  # the data was passed from Python
RUN_DATA_NAME = "run"  # the data is that of `train.from_run`
PICTURE_DATA_NAME = "picture"  # the data is one image of a fractal

MAX_SEED = 2**32 - 1  # the limit of NumPy's legacy seeding, which scikit-learn uses
MAX_CONTRACTION_TARGET = 0.9999  # a contraction constant must be below 1
MAX_STEP_COUNT = 10**9


class BaseConfig:
    """The base of the config classes. `parse_config` rejects keys that are not fields."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012


class ComponentConfig(dict[str, Any]):
    """The `name` of a registered component and its options, in one flat dictionary.

    The component's registry validates the options.

    >>> model = ComponentConfig.from_value({"name": "moe", "experts": 8, "hidden": None})
    >>> model.name, model.options
    ('moe', {'experts': 8})
    """

    @property
    def name(self) -> str:
        return self["name"]

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self.items() if key != "name"}

    def __or__(self, other: Any) -> "ComponentConfig":  # type: ignore[override]
        return ComponentConfig({**self, **other})

    @classmethod
    def from_value(cls, value: Any) -> "ComponentConfig":
        """Convert a name, or a mapping of `name` and options.

        Options may also be nested under the key `options`. Those that are `None` are dropped, so they stay automatic.
        """
        entries: Any = {"name": value} if isinstance(value, str) else value
        if not isinstance(entries, Mapping) or not isinstance(entries.get("options") or {}, Mapping):
            raise ValueError("give a name, or a mapping of a name and options")
        if not isinstance(entries.get("name"), str | None):
            raise ValueError("its name must be a string")

        flattened = {**entries, **(entries.get("options") or {})}
        return cls({key: option for key, option in flattened.items() if key != "options" and option is not None})

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(cls.from_value)


@dataclass
class DataConfig(BaseConfig):
    """The data source and its options. `docs/data.md` describes each source."""

    name: str = "digits"
    path: str | None = None
    root: str = "datasets"  # the directory of the standard datasets
    columns: list[str] | None = None
    separator: str | None = None
    decimal: str | None = None
    types: dict[Any, str] | None = None  # column types, by column name or index
    missing: str | None = None  # the policy for missing values
    system: str | None = None  # the affine system of `data=fractal`
    points: int = 20_000  # the number of generated points
    noise: float = 0.05  # the noise standard deviation of `data=moons`
    size: int | None = None  # the side to which images are resized
    background: str | None = None
    held_out: float | None = None  # the fraction of rows that is held out
    store: bool = False  # whether the finished run keeps its encoded rows


@dataclass
class AutoencoderConfig(BaseConfig):
    """The options of `space=autoencoder`, or the source of a trained autoencoder."""

    latent: int | None = None  # the latent dimension
    width: int | None = None  # the channel count
    steps: int | None = None
    batch: int | None = None  # the batch size
    rate: float | None = None  # the learning rate
    depth: int | None = None  # the number of extra residual blocks at each resolution
    sharpen: int | None = None  # the number of steps of perceptual refinement
    pretrained: str | None = None
    from_run: str | None = None

    def __post_init__(self) -> None:
        validate_range("autoencoder.depth", self.depth, 0, 16)
        validate_range("autoencoder.sharpen", self.sharpen, 0, MAX_STEP_COUNT)
        validate_range("autoencoder.latent", self.latent, 2, 4096)
        validate_range("autoencoder.width", self.width, 4, 512)
        validate_range("autoencoder.steps", self.steps, 1, MAX_STEP_COUNT)
        validate_range("autoencoder.batch", self.batch, 2, 2**16)
        validate_range("autoencoder.rate", self.rate, 1e-9, 1e9)


@dataclass
class ContractionConfig(BaseConfig):
    """How training keeps the system contractive."""

    target: float = 0.9  # the maximum contraction constant
    weight: float = 1.0  # the weight of the penalty
    mode: str = "project"
    every: int | None = None  # the number of steps between evaluations of the constant

    def __post_init__(self) -> None:
        validate_range("contraction.target", self.target, 0.001, MAX_CONTRACTION_TARGET)
        validate_range("contraction.weight", self.weight, 0, 1e9)
        validate_range("contraction.every", self.every, 1, 10**6)
        validate_choice("contraction.mode", self.mode, ("project", "penalty", "none"))
        if self.mode == "none" and self.weight != ContractionConfig.weight:
            raise IfsgenError("contraction.weight does nothing with contraction.mode=none; remove one of them.")


@dataclass
class TrainConfig(BaseConfig):
    """The budget and the recipe for training the IFS."""

    steps: int | None = None
    seconds: float | None = None
    from_run: str | None = None
    start: ComponentConfig = field(default_factory=ComponentConfig)  # the initializer
    schedule: ComponentConfig = field(default_factory=ComponentConfig)  # the learning rate schedule
    optimiser: str | None = None
    batch: int | None = None  # the batch size of each process
    rate: float | None = None  # the learning rate
    pool: float | None = None  # the fraction of inputs that is taken from persistent chains
    calibrate: bool | None = None  # whether to match the variance of the samples to the data after training
    checkpoint_seconds: float = 30.0

    def __post_init__(self) -> None:
        validate_range("train.steps", self.steps, 0, MAX_STEP_COUNT)
        validate_range("train.seconds", self.seconds, 0.01, 1e8)
        validate_range("train.checkpoint_seconds", self.checkpoint_seconds, 0, math.inf)
        validate_range("train.batch", self.batch, 2, 2**22)
        validate_range("train.rate", self.rate, 1e-12, 1e9)
        validate_range("train.pool", self.pool, 0, 1)
        validate_choice("train.optimiser", self.optimiser or "adam", ("adam", "muon"))


@dataclass
class ReportConfig(BaseConfig):
    """The options of the bounds and the report."""

    block: int | None = None  # the number of states in one optimal transport batch
    blocks: int = 8  # the maximum number of such batches
    order: int | None = None  # the order p of the Wasserstein distance
    confidence: float = 0.95
    features: str | None = None  # a timm model on Hugging Face, for the Fréchet distance
    show_data: bool = False  # whether the plots may show rows of the data, which `data.store` also allows

    def __post_init__(self) -> None:
        validate_range("report.block", self.block, 1, 5000)
        validate_range("report.blocks", self.blocks, 2, 1000)
        validate_range("report.order", self.order, 1, 2)
        validate_range("report.confidence", self.confidence, 0.5, 0.999999)


@dataclass
class Config(BaseConfig):
    """All the settings that determine a run."""

    data: DataConfig = field(default_factory=DataConfig)
    space: ComponentConfig = field(default_factory=ComponentConfig)
    autoencoder: AutoencoderConfig = field(default_factory=AutoencoderConfig)
    model: ComponentConfig = field(default_factory=ComponentConfig)
    loss: ComponentConfig = field(default_factory=ComponentConfig)
    contraction: ContractionConfig = field(default_factory=ContractionConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    report: ReportConfig = field(default_factory=ReportConfig)
    seed: int = 0

    def __post_init__(self) -> None:
        validate_range("seed", self.seed, 0, MAX_SEED)
        if self.train.from_run is None:  # otherwise the model and the loss default to those of the source run
            self.model.setdefault("name", "affine" if self.data.name == PICTURE_DATA_NAME else "cascade")
            self.loss.setdefault("name", "debiased")
        for component in self.space, self.train.start, self.train.schedule:
            component.setdefault("name", "auto")


class _Synonyms(NamedTuple):
    """The names that other libraries give to one of our settings."""

    settings: tuple[str, ...]  # our keys; the first is suggested unless the user's prefix selects another
    meaning: str
    names: tuple[str, ...]


_SYNONYMS = (
    _Synonyms(("train.rate", "autoencoder.rate"), "the learning rate", ("lr", "learning_rate")),
    _Synonyms(("train.batch", "autoencoder.batch"), "the batch size", ("batch_size", "batchsize", "bs")),
    _Synonyms(
        ("train.steps", "autoencoder.steps"),
        "the number of optimizer steps (there is no setting for epochs)",
        ("epoch", "epochs", "n_epochs", "num_epochs", "max_epochs"),
    ),
    _Synonyms(
        ("train.steps", "autoencoder.steps"),
        "the number of optimizer steps",
        ("n_steps", "num_steps", "max_steps", "max_iter", "n_iter"),
    ),
    _Synonyms(("train.optimiser",), "the optimizer of the IFS (adam or muon)", ("optimizer", "optim")),
    _Synonyms(("train.schedule",), "the learning rate schedule of the IFS", ("scheduler", "lr_scheduler")),
    _Synonyms(("autoencoder.latent",), "the latent dimension", ("latent_dim", "latent_size")),
    _Synonyms(("seed",), "the random seed", ("random_state", "random_seed")),
)


def validate_choice(key: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise an `IfsgenError` that names the setting `key` unless `value` is one of `choices`."""
    if value not in choices:
        raise IfsgenError(f"{key} is {value!r}; choose among {', '.join(choices)}.")


def validate_range(key: str, value: float | None, low: float, high: float) -> None:
    """Raise an `IfsgenError` that names the setting `key` unless `value` is `None` or in `[low, high]`."""
    if value is not None and not low <= value <= high:
        raise IfsgenError(f"{key} is {value}; give a value from {low:,} to {high:,}.")


def validate_type(expected_type: Any, value: Any, key: str = "") -> Any:
    """Convert `value` to `expected_type` with pydantic.

    Args:
        expected_type: A type annotation or a config class.
        value: The value to convert.
        key: The name of the setting in error messages. The default is the path of the invalid field in `value`.

    Raises:
        IfsgenError: For the first validation error.
    """
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(expected_type).validate_python(value)
    except ValidationError as error:
        details = error.errors()[0]

    key = key or ".".join(map(str, details["loc"]))
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, IfsgenError):  # raised by a `__post_init__`
        raise cause
    if details["type"] == "unexpected_keyword_argument":
        raise IfsgenError(format_unknown_setting(key, dict(iter_setting_types(expected_type))))
    reason = str(cause or details["msg"].lower())
    raise IfsgenError(f"{key or 'the settings'} cannot be {details['input']!r:.60}: {reason}.")


def parse_config[T: BaseConfig](config_class: type[T], values: Mapping[str, Any]) -> T:
    """Build and validate a config from plain data. Strings are never interpolated or evaluated."""
    return validate_type(config_class, values)


def to_plain_data(value: Any) -> Any:
    """Convert a config to the nested dictionaries and lists that `parse_config` accepts."""
    if isinstance(value, BaseConfig):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_data(item) for item in value]
    return value


def iter_setting_types(config_class: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the class of every field of a dataclass, recursively. `X | None` gives `X`."""
    if not is_dataclass(config_class):
        return
    for setting in fields(config_class):
        annotation = get_args(setting.type)[0] if isinstance(setting.type, UnionType) else setting.type
        yield prefix + setting.name, get_origin(annotation) or annotation
        yield from iter_setting_types(annotation, f"{prefix}{setting.name}.")


def format_unknown_setting(key: str, known_keys: Collection[str]) -> str:
    """Format the error message for the unknown setting `key`, with the setting that the user probably means.

    >>> format_unknown_setting("lr", ["seed", "train.rate"])
    'there is no setting lr; use train.rate, the learning rate.'
    """
    group, _, name = key.rpartition(".")
    for synonyms in _SYNONYMS:
        candidates = [setting for setting in synonyms.settings if setting in known_keys]
        if name in synonyms.names and candidates:
            setting = next((candidate for candidate in candidates if candidate.startswith(f"{group}.")), candidates[0])
            return f"there is no setting {key}; use {setting}, {synonyms.meaning}."

    close_matches = difflib.get_close_matches(key, known_keys, 1)
    remedy = f"did you mean {close_matches[0]}?" if close_matches else "docs/reference.md lists all settings."
    return f"there is no setting {key}; {remedy}"
