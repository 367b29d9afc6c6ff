"""The structured config of each command. The docstring of a command's class starts its --help."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from ifsgen.config import Config, DataConfig, TrainConfig


@dataclass
class LocalOptions:
    """The settings for this machine. They come only from the command line, never from a run directory."""

    device: str = "auto"
    imports: list[str] = field(default_factory=list)  # modules that register components


@dataclass
class ModelOptions:
    """The options of the built-in architectures, listed so that they need no `+`. Each architecture validates its own.

    The option `x` of any other architecture is given as `+model.options.x=` or `+model.x=`.
    """

    name: str = "cascade"
    layers: list[Any] | None = None
    bare: Any = None
    ball: Any = None
    leading: Any = None
    rank: Any = None
    labelled: Any = None
    deterministic: Any = None
    sample_branches: Any = None
    experts: Any = None
    hidden: Any = None
    depth: Any = None
    width: Any = None
    anchors: Any = None
    softness: Any = None
    radius: Any = None
    skip: Any = None
    bias: Any = None
    memory: Any = None
    context: Any = None
    tokens: Any = None
    heads: Any = None
    positions: Any = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class LossOptions:
    """The options of the built-in objectives, in the same form as `ModelOptions`."""

    name: str = "debiased"
    blur: Any = None
    epsilon: Any = None
    iterations: Any = None
    block: Any = None
    annealing: Any = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class DataOptions(DataConfig):
    types: Any = None  # untyped, because Hydra does not add keys to a typed mapping


@dataclass
class TrainOptions(TrainConfig):
    start: Any = "auto"  # a name, or a name and options in braces
    schedule: Any = "auto"


@dataclass
class Train(LocalOptions, Config):
    """Train an IFS, then write its samples, its bound and a report. Add --multirun to sweep, as in seed=0,1,2.

    ifsgen-train data=points data.path=mine.csv out=runs/mine
    """

    data: DataOptions = field(default_factory=DataOptions)
    space: Any = "auto"
    model: ModelOptions = field(default_factory=ModelOptions)  # type: ignore[assignment]
    loss: LossOptions = field(default_factory=LossOptions)  # type: ignore[assignment]
    train: TrainOptions = field(default_factory=TrainOptions)
    out: str = "runs/${now:%Y-%m-%d_%H-%M-%S_%f}"
    resume: str | None = None
    logger: str | None = None


@dataclass
class RunOptions(LocalOptions):
    """The settings of the commands that read a finished run."""

    run: str = MISSING


@dataclass
class Sample(RunOptions):
    """Sample a run to .npy, .csv, .tsv, .parquet, .ply, .xyz, .png or .gif, or export its affine maps to .ifs or .yaml.

    out=DIRECTORY/ writes one PNG per sample.
    For an affine model in the plane, out=x.png with 'window=[x0,y0,x1,y1]' or size= renders the attractor.
    Without seed=, each call draws new samples and prints the seed that repeats them.

    ifsgen-sample run=DIR n=10000 out=samples.npy
    """

    out: str = MISSING
    n: int | None = None
    seed: int | None = None
    given: Any = None  # values that every sample has, as in {label:7} or {sex:Male}
    steps: int | None = None
    tolerance: float | None = None
    window: Any = None  # [x0,y0,x1,y1], in the data's units
    size: Any = None  # a width, or [width,height]
    overwrite: bool = False


@dataclass
class ReportOverrides:
    """`ReportConfig`, where `None` keeps the run's own value."""

    block: int | None = None
    blocks: int | None = None
    order: int | None = None
    confidence: float | None = None
    features: str | None = None
    show_data: bool | None = None


@dataclass
class Report(RunOptions):
    """Write bound.json and report.html for a run, or one page that compares the runs of a sweep.

    ifsgen-report run=DIR
    """

    report: ReportOverrides = field(default_factory=ReportOverrides)


@dataclass
class Check(RunOptions):
    """Check a run's data against the ReLU network of its learned maps, or its attractor against a known fractal's.

    On data=fractal, system defaults to the run's own, and system=learned asks for the learned maps.

    ifsgen-check run=DIR
    ifsgen-check run=DIR system=sierpinski
    """

    system: str | None = None
    n: int = 100_000
    k: int | None = None
    tolerance: float | None = None
    seed: int | None = None
    align: bool | None = None  # first estimate the transformation from the system to the data; default for a picture


@dataclass
class Construct:
    """Build the ReLU network of a classical fractal at level k, and draw its cells.

    ifsgen-construct system=cantor k=8 out=DIR
    """

    system: str = MISSING
    k: int = 4
    out: str = MISSING
    recurrent: bool = True
    delta: float = 1e-6
    lift: bool = False


SCHEMAS: dict[str, type] = {schema.__name__.lower(): schema for schema in (Train, Sample, Report, Check, Construct)}
