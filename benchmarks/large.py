"""Nearest neighbours against GPBoost, memory at ten million rows, two processes, and a GPU."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import pyrogp as gp
from benchmarks import peers
from benchmarks.timing import Job, Row, added_memory, once, race


def split(folder: Path, name: str, number: int = 0) -> list[np.ndarray]:
    """Training inputs and targets, then test ones. With no splits on file, a seeded tenth."""
    table = pd.read_csv(next(folder.glob(f"{name}.csv*"))).to_numpy(float)
    held = np.random.default_rng(number).permutation(len(table))[: len(table) // 10]
    if (path := folder / f"splits/{name}.csv.gz").exists():
        held = pd.read_csv(path).query(f"split == {number}")["row"].to_numpy()
    train, test = np.delete(table, held, 0), table[held]
    return [train[:, :-1], train[:, -1], test[:, :-1], test[:, -1]]


def log_loss(y: np.ndarray, mean: Any, variance: Any) -> float:
    mean, variance = np.asarray(mean), np.asarray(variance)
    return float(np.mean(np.log(2 * np.pi * variance) + (y - mean) ** 2 / variance) / 2)


def standardized(X: np.ndarray, y: np.ndarray, Xnew: np.ndarray) -> list[np.ndarray]:
    """Without the constant columns."""
    X, Xnew = (part[:, np.ptp(X, 0) > 0] for part in (X, Xnew))
    return [(X - X.mean(0)) / X.std(0), (y - y.mean()) / y.std(), (Xnew - X.mean(0)) / X.std(0)]


def gpboost_moments(
    X: np.ndarray, y: np.ndarray, Xnew: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    import gpboost

    model = gpboost.GPModel(
        gp_coords=X,
        cov_function="matern_ard",
        cov_fct_shape=1.5,
        gp_approx="vecchia",
        num_neighbors=20,
    )
    found = model.fit(y=y).predict(gp_coords_pred=Xnew, predict_var=True)
    return found["mu"], found["var"]


def vecchia(library: str, folder: Path, name: str, rows: int | None) -> Job:
    X, y, Xnew, ynew = split(folder, name)
    inputs, targets, new = standardized(X[:rows], y := y[:rows], Xnew)

    def job() -> float:
        if library == "GPBoost":
            mean, variance = gpboost_moments(inputs, targets, new)
        else:
            gp.fit(
                model := gp.models.VecchiaGP(
                    inputs, targets, peers.pyro_kernel(gp, "Matern32", X.shape[1])
                )
            )
            mean, variance = (
                (prediction := model.predict(new)).mean.numpy(),
                prediction.variance.numpy(),
            )
        return log_loss(ynew, y.mean() + y.std() * mean, y.var() * variance)

    return job


def vecchia_fit(folder: Path) -> Iterator[Row]:
    for name in ("power", "soil"):
        runs = {
            key: once(*(partial(vecchia, key, folder, name, n) for n in (None, 100)))
            for key in ("pyrogp", "GPBoost")
        }
        losses = " against ".join(f"{loss:.3f}" for _, loss in runs.values())
        yield Row(f"{name}: log loss {losses}", {key: run[0] for key, run in runs.items()}, 2, "s")


def sparse(variational: bool, size: int) -> Any:
    X = torch.empty(size, 4).uniform_(0, 2.5)
    more = [gp.likelihoods.Binary()] if variational else []
    y = X[:, 0].sin().round_() if variational else X[:, 0].sin()
    kind = gp.models.VariationalSparseGP if variational else gp.models.SparseGPRegression
    return kind(X, y, peers.pyro_kernel(gp, "Matern52", 4), torch.rand(200, 4) * 2.5, *more)


def streaming(variational: bool, size: int) -> Job:
    model = sparse(variational, size)
    return lambda: gp.train(model, num_steps=1) and model.predict(model.X).mean.sum()


def bounded_memory() -> Iterator[Row]:
    for variational in (False, True):
        for size in (10**6, 10**7):
            start = time.perf_counter()
            megabytes = added_memory(*(partial(streaming, variational, n) for n in (size, 1000)))
            kind, seconds = (
                "variational" if variational else "regression",
                time.perf_counter() - start,
            )
            case = f"{kind}, N={size:,}: {seconds:.0f} s"
            yield Row(case, {"pyrogp": megabytes}, 0, "MB")


def two_processes() -> Iterator[Row]:
    for kind in ("regression", "variational"):
        times = {}
        for label, count in (("pyrogp", 2), ("one process", 1)):
            launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1"
            launch += f" --nproc-per-node={count} -m benchmarks.large"
            output = subprocess.check_output(
                [sys.executable, *launch.split(), kind], env=os.environ | {"OMP_NUM_THREADS": "1"}
            )
            times[label] = float(output)
        yield Row(f"{kind}, N=100,000", times, 0)


def on_gpu(library: str, size: int, inducing: int) -> Job:
    X, y = (part.cuda() for part in peers.simulate(size, 4))
    Xu = X[:inducing] if inducing else None
    if library == "pyrogp":
        kernel = peers.pyro_kernel(gp, "Matern52", 4)
        model = (
            gp.models.SparseGPRegression(X, y, kernel, Xu)
            if inducing
            else gp.models.GPRegression(X, y, kernel)
        )
        return partial(gp.train, model, num_steps=3)
    peer = peers.gpytorch_regression(X, y, "Matern52", Xu).cuda()
    evidence = peers.gpytorch.mlls.ExactMarginalLogLikelihood(peer.likelihood, peer)
    return partial(peers.adam, peer, lambda: -evidence(peer(X), y), 3)


def gpu_step() -> Iterator[Row]:
    for size, inducing in ((3000, 0), (30_000, 0), (10**6, 500)):
        times = race(
            {key: partial(on_gpu, key, size, inducing) for key in ("pyrogp", "GPyTorch")}, 3
        )
        yield Row(f"N={size:,}, M={inducing or size:,}", times, 2)


if __name__ == "__main__":  # one rank of `two_processes`
    torch.set_default_dtype(torch.float64)
    shard = sparse(sys.argv[1] == "variational", 10**5 // int(os.environ["WORLD_SIZE"]))
    gp.train(shard, num_steps=1, distributed=True)
    started = time.perf_counter()
    gp.train(shard, num_steps=10, distributed=True)
    if os.environ["RANK"] == "0":
        print(100 * (time.perf_counter() - started))
