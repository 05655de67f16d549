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
    splits = folder / f"splits/{name}.csv.gz"
    if splits.exists():
        held = pd.read_csv(splits).query(f"split == {number}")["row"].to_numpy()
    else:
        held = np.random.default_rng(number).permutation(len(table))[: len(table) // 10]
    train, test = np.delete(table, held, 0), table[held]
    return [train[:, :-1], train[:, -1], test[:, :-1], test[:, -1]]


def log_loss(y: np.ndarray, mean: Any, variance: Any) -> float:
    mean, variance = np.asarray(mean), np.asarray(variance)
    return float(np.mean(np.log(2 * np.pi * variance) + (y - mean) ** 2 / variance) / 2)


def standardized(X: np.ndarray, y: np.ndarray, Xnew: np.ndarray) -> list[np.ndarray]:
    """Each on the scale of the training data, and without the constant columns."""
    varies = np.ptp(X, 0) > 0
    X, Xnew = X[:, varies], Xnew[:, varies]
    centre, spread = X.mean(0), X.std(0)
    return [(X - centre) / spread, (y - y.mean()) / y.std(), (Xnew - centre) / spread]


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
    """Fit the first so many rows, and return the log loss on the test rows."""
    X, y, Xnew, ynew = split(folder, name)
    X, y = X[:rows], y[:rows]
    inputs, targets, new = standardized(X, y, Xnew)

    def job() -> float:
        if library == "GPBoost":
            mean, variance = gpboost_moments(inputs, targets, new)
        else:
            kernel = peers.pyro_kernel(gp, "Matern32", X.shape[1])
            model = gp.models.VecchiaGP(inputs, targets, kernel)
            gp.fit(model)
            prediction = model.predict(new)
            mean, variance = prediction.mean.numpy(), prediction.variance.numpy()
        return log_loss(ynew, y.mean() + y.std() * mean, y.var() * variance)

    return job


def vecchia_fit(folder: Path) -> Iterator[Row]:
    for name in ("power", "soil"):
        times, losses = {}, {}
        for library in ("pyrogp", "GPBoost"):
            make = partial(vecchia, library, folder, name)
            times[library], losses[library] = once(partial(make, None), partial(make, 100))
        case = f"{name}: log loss {losses['pyrogp']:.3f} against {losses['GPBoost']:.3f}"
        yield Row(case, times, 2, "s")


def sparse(kind: str, size: int) -> Any:
    """A "regression" or a "variational" classifier, with 200 inducing points."""
    X = torch.empty(size, 4).uniform_(0, 2.5)
    y = X[:, 0].sin()
    kernel = peers.pyro_kernel(gp, "Matern52", 4)
    Xu = torch.rand(200, 4) * 2.5
    if kind == "regression":
        return gp.models.SparseGPRegression(X, y, kernel, Xu)
    return gp.models.VariationalSparseGP(X, y.round_(), kernel, Xu, gp.likelihoods.Binary())


def streaming(kind: str, size: int) -> Job:
    model = sparse(kind, size)

    def job() -> torch.Tensor:
        gp.train(model, num_steps=1)
        return model.predict(model.X).mean.sum()

    return job


def bounded_memory() -> Iterator[Row]:
    for kind in ("regression", "variational"):
        for size in (10**6, 10**7):
            start = time.perf_counter()
            megabytes = added_memory(partial(streaming, kind, size), partial(streaming, kind, 1000))
            seconds = time.perf_counter() - start
            yield Row(f"{kind}, N={size:,}: {seconds:.0f} s", {"pyrogp": megabytes}, 0, "MB")


def sharded_step(kind: str, processes: int) -> float:
    """The milliseconds of a step, as `one_rank` reports them. Each process has one thread."""
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1"
    launch += f" --nproc-per-node={processes} -m benchmarks.large {kind}"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return float(subprocess.check_output([sys.executable, *launch.split()], env=environment))


def one_rank(kind: str, steps: int = 10) -> None:
    torch.set_default_dtype(torch.float64)
    shard = sparse(kind, 10**5 // int(os.environ["WORLD_SIZE"]))
    gp.train(shard, num_steps=1, distributed=True)
    start = time.perf_counter()
    gp.train(shard, num_steps=steps, distributed=True)
    if os.environ["RANK"] == "0":
        print(1e3 * (time.perf_counter() - start) / steps)


def two_processes() -> Iterator[Row]:
    for kind in ("regression", "variational"):
        times = {"pyrogp": sharded_step(kind, 2), "one process": sharded_step(kind, 1)}
        yield Row(f"{kind}, N=100,000", times, 0)


def on_gpu(library: str, size: int, inducing: int) -> Job:
    """Three steps of training. With no inducing points, the model is the exact one."""
    X, y = (part.cuda() for part in peers.simulate(size, 4))
    Xu = X[:inducing] if inducing else None
    if library == "pyrogp":
        kernel = peers.pyro_kernel(gp, "Matern52", 4)
        if inducing:
            model = gp.models.SparseGPRegression(X, y, kernel, Xu)
        else:
            model = gp.models.GPRegression(X, y, kernel)
        return partial(gp.train, model, num_steps=3)
    peer = peers.gpytorch_regression(X, y, "Matern52", Xu).cuda()
    evidence = peers.gpytorch.mlls.ExactMarginalLogLikelihood(peer.likelihood, peer)
    return partial(peers.adam, peer, lambda: -evidence(peer(X), y), 3)


def gpu_step() -> Iterator[Row]:
    for size, inducing in ((3000, 0), (30_000, 0), (10**6, 500)):
        makers = {name: partial(on_gpu, name, size, inducing) for name in ("pyrogp", "GPyTorch")}
        yield Row(f"N={size:,}, M={inducing or size:,}", race(makers, steps=3), 2)


if __name__ == "__main__":
    one_rank(sys.argv[1])
