"""`ifsgen-sample`: the suffix of `out=` selects the output."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ifsgen.errors import IfsgenError, translate_write_errors
from ifsgen.runtime.storage import write_atomically

if TYPE_CHECKING:
    from ifsgen.api.model import Model

DEFAULT_SAMPLE_COUNT = 10_000
MAP_SUFFIXES = (".ifs", ".yaml")


def run_sample(run: str, device: str, out: str, overwrite: bool, window: Any, size: Any, **options: Any) -> None:
    """Write samples, a plot, an animation, a rendering or the maps of the model in `run`.

    The arguments are the fields of `schemas.Sample`. `options` holds `n`, `seed`, `given`, `steps` and `tolerance`.
    """
    path = Path(os.path.expanduser(out))
    suffix = path.suffix.lower()
    is_directory = out.endswith(("/", os.sep)) or path.is_dir()
    has_view = window is not None or size is not None
    if has_view and (is_directory or suffix != ".png"):
        key = "size" if window is None else "window"
        raise IfsgenError(f"{key} applies only to a .png file; remove it, or write one.")
    if is_directory:
        _validate_output_directory(path, overwrite)
    else:
        _validate_output_file(path, overwrite, options)

    from ifsgen.api.model import load

    model = load(run, device)
    if is_directory:
        _write_sample_directory(model, path, **options)
    elif suffix in MAP_SUFFIXES:
        _write_maps(model, path)
    elif suffix == ".png" and (has_view or model.modality.prefers_rendering(model.sampler)):
        _reject_options(options, "here, as the attractor is rendered and not sampled")
        _write_rendering(model, path, window, size)
    else:
        _write_sample_file(model, path, **options)


def _reject_options(options: dict[str, Any], context: str) -> None:
    for key, value in options.items():
        if value is not None:
            raise IfsgenError(f"{key} does nothing {context}; remove it.")


def _validate_output_file(path: Path, overwrite: bool, options: dict[str, Any]) -> None:
    from ifsgen.data import SAMPLE_SUFFIXES

    suffix = path.suffix.lower()
    known_suffixes = (*SAMPLE_SUFFIXES, ".png", ".gif", *MAP_SUFFIXES)
    if suffix not in known_suffixes:
        raise IfsgenError(
            f"cannot infer the format of {path}; end its name in one of {', '.join(known_suffixes)}, "
            "or in / for a directory."
        )
    if suffix in MAP_SUFFIXES:
        _reject_options(options, f"for a {suffix} file, which holds maps and not samples")
    if suffix == ".gif":
        _reject_options({"given": options["given"]}, "for a .gif file")
    if path.exists() and not overwrite:
        raise IfsgenError(f"{path} exists; choose another out=, or add overwrite=true.")


def _validate_output_directory(path: Path, overwrite: bool) -> None:
    with translate_write_errors(path):
        if path.is_file():
            raise IfsgenError(f"{path} is a file, not a directory; choose another out=.")
        if path.exists() and any(path.iterdir()) and not overwrite:
            raise IfsgenError(
                f"{path} is not empty; choose another out=, or add overwrite=true to replace its samples."
            )


def _write_sample_file(model: "Model", path: Path, n: int | None, seed: int | None, given: Any, **burn_in: Any) -> None:
    from ifsgen.sampling import resolve_seed

    seed = resolve_seed(seed)
    with write_atomically(path) as temporary_path:
        match path.suffix.lower():
            case ".png":
                model.modality.sample_and_plot(model.sampler, n, seed, given=given, **burn_in).save(temporary_path)
            case ".gif":
                model.modality.write_animation(model.sampler, temporary_path, n, seed, **burn_in)
            case _:
                n = DEFAULT_SAMPLE_COUNT if n is None else n
                model.modality.write_samples(model.sampler, temporary_path, n, seed, given=given, **burn_in)
    print(f"Wrote {path} with seed={seed}")


def _write_sample_directory(model: "Model", path: Path, n: int | None, seed: int | None, **options: Any) -> None:
    from ifsgen.sampling import resolve_seed

    n = DEFAULT_SAMPLE_COUNT if n is None else n
    seed = resolve_seed(seed)
    model.modality.write_sample_directory(model.sampler, path, n, seed, **options)
    print(f"Wrote {n:,} PNG files in {path} with seed={seed}")


def _write_maps(model: "Model", path: Path) -> None:
    with write_atomically(path) as temporary_path:
        model.affine_system().save(temporary_path)
    print(f"Wrote {path}")


def _write_rendering(model: "Model", path: Path, window: Any, size: Any) -> None:
    image = model.render(window, size)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path)
    remark = "" if image.getbbox() else "; it is blank, as the attractor does not intersect this window"
    print(f"Wrote {path}, {image.width} × {image.height}{remark}")
