"""Fair timing and peak memory, and the rows that report them."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

Job = Callable[[], Any]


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
        return min(peers) / self.values["pyrogp"]

    def __str__(self) -> str:
        values = "  ".join(f"{name} {value:.4g}" for name, value in self.values.items())
        verdict = "" if self.ratio >= self.goal else f"  BELOW {self.goal:g}x"
        return f"{self.case:<48} {self.ratio:6.2f}x  {values} {self.unit}{verdict}"


def seconds(job: Job, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    return (time.perf_counter() - start) / repeats


def race(jobs: dict[str, Job], steps: int = 1) -> dict[str, float]:
    """Median milliseconds per step. The jobs take turns, so that drift touches all alike."""
    first = {name: seconds(job) for name, job in jobs.items()}
    if max(first.values()) < 1:
        first = {name: seconds(job) for name, job in jobs.items()}
    rounds = 7 if max(first.values()) < 0.3 else 3
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            times[name].append(seconds(job, max(1, int(0.03 / first[name]))))
    return {name: 1e3 * statistics.median(values) / steps for name, values in times.items()}


def _peak_megabytes() -> float:
    if sys.platform == "linux":  # where getrusage would report the parent's peak
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _added_megabytes(dtype: torch.dtype, make: Callable[[], Job], warm: Callable[[], Job]) -> float:
    torch.set_default_dtype(dtype)
    warm()()
    job = make()
    before = _peak_megabytes()
    job()
    return _peak_megabytes() - before


def added_memory(make: Callable[[], Job], warm: Callable[[], Job]) -> float:
    """Megabytes that a job adds to a new process's peak, after a small one has loaded the code."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_added_megabytes, torch.get_default_dtype(), make, warm).result()
