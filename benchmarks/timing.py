"""Fair timing and peak memory, and the rows that report them.

Each job runs in a process of its own. In a shared one, the state that one library leaves in the
memory allocator changes the next one's time by a third or more.
"""

import math
import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

Job = Callable[[], Any]
Maker = Callable[[], Job]  # builds a job inside the worker, so it must be picklable

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["benchmarks.peers", "torch._dynamo"])
_job: Job


@dataclass
class Row:
    """One case: what pyrogp and each peer took, and by what ratio pyrogp aims to be ahead."""

    case: str
    values: dict[str, float]
    goal: float
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        peers = [value for name, value in self.values.items() if name != "pyrogp"]
        return min(peers, default=math.nan) / self.values["pyrogp"]

    def __str__(self) -> str:
        values = "  ".join(f"{name} {value:.4g}" for name, value in self.values.items())
        verdict = f"  BELOW {self.goal:g}x" if self.ratio < self.goal else ""
        return f"{self.case:<48} {self.ratio:6.2f}x  {values} {self.unit}{verdict}"


def _prepare(dtype: torch.dtype, make: Maker) -> None:
    global _job
    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")  # the peers warn about jitter
    _job = make()


def _worker(make: Maker) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, _PROCESSES, _prepare, (torch.get_default_dtype(), make))


def _seconds() -> float:
    """The mean time of the job over at least 50 ms."""
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.05:
        _job()
        count += 1
    time.sleep(0.01)  # idle threads spin for a while, and would slow the next library
    return elapsed / count


def race(makers: dict[str, Maker], steps: int = 1) -> dict[str, float]:
    """Median milliseconds per step, after a warm-up. Jobs take turns, so drift touches all."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_worker(make)) for name, make in makers.items()}

        def one_round() -> list[float]:
            return [worker.submit(_seconds).result() for worker in workers.values()]

        slowest = max(one_round())
        rounds = [one_round() for _ in range(5 if slowest < 0.5 else 3 if slowest < 2 else 2)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    return {name: 1e3 * median / steps for name, median in zip(makers, medians, strict=True)}


def _added_megabytes(make: Maker) -> float:
    _job()
    job = make()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    job()
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return added / (2**20 if sys.platform == "darwin" else 2**10)


def added_memory(make: Maker, warm: Maker) -> float:
    """Megabytes that a job adds to a process's peak, after a small one has loaded the code."""
    with _worker(warm) as worker:
        return worker.submit(_added_megabytes, make).result()


def _timed(make: Maker) -> tuple[float, Any]:
    _job()
    torch.manual_seed(0)
    job, start = make(), time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def once(make: Maker, warm: Maker) -> tuple[float, Any]:
    """The seconds that one long job takes, and its result, after another has loaded the code."""
    with _worker(warm) as worker:
        return worker.submit(_timed, make).result()
