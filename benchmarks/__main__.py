"""Run suites of benchmarks, print each row, and save them for the docs."""

import argparse
import json
import platform
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import estimators, everything, exact, fitting, guides, large, markov, models, series

SIMULATED = [
    exact.exact_step,
    exact.exact_memory,
    exact.conditional,
    models.sparse_step,
    models.variational_step,
    models.prediction,
    models.nuts_gradient,
    guides.guide_step,
    guides.compile_time,
    markov.markov_fit,
    markov.markov_accuracy,
    markov.markov_scaling,
    series.series_step,
    series.series_prediction,
    series.series_scale,
    everything.every_way,
    everything.other_ways,
    large.bounded_memory,
    large.two_processes,
    *[large.gpu_step] * torch.cuda.is_available(),
]
ON_DATA = [
    estimators.small_regression,
    estimators.large_regression,
    estimators.classification,
    estimators.forecasting,
    large.vecchia_fit,
    fitting.classification_fit,
    markov.binary_panels,
    series.series_fit,
]


def describe_run(dtype: str) -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "pyro-ppl", "gpytorch"))
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    return f"{dtype}, {torch.get_num_threads()} threads, {processor}; {libraries}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = ", ".join(suite.__name__ for suite in SIMULATED + ON_DATA)
    parser.add_argument("suites", nargs="*", help=f"any of {names}; by default all that can run")
    parser.add_argument("--data", type=Path, help="a folder of the data sets that some suites need")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--save", type=Path, help="a JSON file in which to replace these suites")
    options = parser.parse_args()
    suites = {suite.__name__: suite for suite in SIMULATED}
    suites |= {suite.__name__: partial(suite, options.data) for suite in ON_DATA if options.data}
    if unknown := set(options.suites) - set(suites):
        parser.error(f"there is no suite {unknown.pop()!r}, or it needs --data")
    torch.set_default_dtype(getattr(torch, options.dtype))

    for name in options.suites or suites:
        print(f"\n{name} ({describe_run(options.dtype)})")
        rows = []
        for row in suites[name]():
            print(row, flush=True)
            values = {library: float(f"{value:.4g}") for library, value in row.values.items()}
            rows.append({**vars(row), "values": values})
        if options.save:
            saved = json.loads(options.save.read_text()) if options.save.exists() else {}
            saved[name] = {"run": describe_run(options.dtype), "rows": rows}
            options.save.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
