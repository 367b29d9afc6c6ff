"""Run the quality and timing benchmarks: `python benchmarks/run.py`. Keep the machine otherwise idle."""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd
import quality
import timings


def record_result(path: Path, result: dict[str, Any]) -> None:
    """Append `result` to the JSON Lines file `path`, and print it."""
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")
    fields = [f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in result.items()]
    print(*fields, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", default=["moons", "mnist"], help="moons, mnist, cifar10 or a table's path")
    parser.add_argument("--columns", nargs="+", help="the columns of the table to use")
    parser.add_argument("--only", nargs="+", help="methods, or method:budget, such as flow or cascade:120")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--timings", nargs="*", default=list(timings.SUITES), choices=timings.SUITES)
    parser.add_argument("--root", type=Path, default=Path("datasets"), help="the directory of the datasets")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="results are appended to those here")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    sample_directory = options.out / "samples"
    sample_directory.mkdir(parents=True, exist_ok=True)

    quality_path = options.out / "quality.jsonl"
    for source in options.data:
        task = quality.create_task(source, options.root, options.out, options.columns)
        for result in quality.measure_quality(task, options.seeds, options.only, sample_directory):
            record_result(quality_path, {"data": task.name} | result)
    if quality_path.exists():
        results = pd.DataFrame([json.loads(line) for line in quality_path.read_text().splitlines()])
        quality.plot_results(results, options.out / "quality.png")
        print(quality.format_summary(results))

    for suite_name in options.timings:
        for result in timings.SUITES[suite_name]():
            record_result(options.out / "timings.jsonl", result)


if __name__ == "__main__":
    main()
