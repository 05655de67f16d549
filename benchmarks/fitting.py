"""`fit` on real data, against 1,000 Adam steps of the same model in GPyTorch."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import pyrogp as gp
from benchmarks import peers
from benchmarks.timing import Job, Row, once


def load(path: Path) -> tuple[Tensor, Tensor]:
    """Standardized inputs, since Adam gets nowhere on raw ones, and labels of 0 or 1."""
    table = torch.tensor(np.loadtxt(path, delimiter=",", skiprows=1)).to(torch.get_default_dtype())
    X = table[:, :-1]
    return (X - X.mean(0)) / X.std(0), (table[:, -1] > 0).to(X)


def fitting(library: str, path: Path, inducing: int, steps: int) -> Job:
    X, y = load(path)
    Xu = X[torch.randperm(len(X))[:inducing]] if inducing else X
    if library == "GPyTorch":
        model = peers.VariationalGP(Xu, "RBF", whiten=True, learn=inducing > 0)
        return lambda: peers.adam(model, partial(model.loss, X, y), steps)
    kernel, likelihood = peers.pyro_kernel(gp, "RBF", X.shape[1]), gp.likelihoods.Binary()
    if inducing:
        return lambda: gp.fit(gp.models.VariationalSparseGP(X, y, kernel, Xu, likelihood)).loss
    return lambda: gp.fit(gp.models.VariationalGP(X, y, kernel, likelihood)).loss


def classification_fit(folder: Path) -> Iterator[Row]:
    for name in ("banana", "pima"):
        for inducing in (0, 16, 50):
            runs = {
                library: once(
                    *(
                        partial(fitting, library, folder / f"{name}.csv", inducing, n)
                        for n in (1000, 2)
                    )
                )
                for library in ("pyrogp", "GPyTorch")
            }
            label = f"{name}, {f'M={inducing}' if inducing else 'dense'}"
            elbos = " against ".join(f"{-loss:.2f}" for _, loss in runs.values())
            yield Row(f"{label}: ELBO {elbos}", {key: run[0] for key, run in runs.items()}, 5, "s")
