"""Jobs that give one answer on all the data or on shards. torchrun starts this as a script."""

import os
import sys
import time
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from oracles import coin_data, coin_walk

import pyrogp as gp
from pyrogp.easyguide import MarkovGuide, easy_guide


def jobs(rows, distributed):
    torch.set_default_dtype(torch.float64)
    pyro.set_rng_seed(0)
    X = 6 * torch.rand(90).sort().values
    y, flips = (
        torch.stack([X.sin(), X.cos()]) + 0.3 * torch.randn(2, 90),
        coin_data(4, 90, 0.8)[0][:, rows],
    )
    y[0, 4], Xu, results = torch.nan, torch.linspace(0, 6, 5), {}
    models, options = gp.models, {"distributed": distributed}

    def build(kind):
        if kind == "binary":
            return models.VariationalSparseGP(
                X[rows], y[1, rows] > 0, gp.kernels.RBF(1), Xu, gp.likelihoods.Binary()
            )
        return models.SparseGPRegression(X[rows], y[:, rows], gp.kernels.RBF(1), Xu, approx=kind)

    for kind in ("VFE", "FITC", "binary"):
        losses = gp.train(model := build(kind), num_steps=15, **options)
        results[f"train {kind}"] = (
            losses,
            model.predict(X).mean,
            [part.detach() for part in model(X)],
        )
    for kind in ("VFE", "binary"):
        report = gp.fit(model := build(kind).fix("Xu"), tolerance=1e-4, **options)
        results[f"fit {kind}"] = report.converged, report.loss, model.predict(X).mean

    @easy_guide(coin_walk)
    def points(self, batch, rows, size):
        self.map_estimate("drift")
        with self.plate("series", size, subsample=rows):
            self.group("state").map_estimate()

    points.init = lambda site: torch.full(site["fn"].shape(), 0.5)
    args = flips, torch.arange(flips.shape[1]), flips.shape[1]
    results["train guide"] = (
        gp.train(points, batches=[args], num_steps=15, **options),
        points.drift.detach(),
    )
    report = gp.fit(guide := MarkovGuide(coin_walk, others="gaussian"), *args, **options)
    results["fit guide"] = report.converged, guide.loc.detach(), guide.scale_tril.detach()
    return results


def failing(rank, folder):
    """One rank raises and lives on, until the other has noticed."""

    def model(y):
        calls.append(1)
        assert rank == 0 or len(calls) < 6
        with pyro.plate("series", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("mean", torch.zeros(())), 1.0), obs=y)

    calls, noticed = [], folder / "noticed"
    try:
        gp.train(
            easy_guide(model)(lambda *_: None), batches=[(torch.ones(2 + rank),)], distributed=True
        )
    except RuntimeError:
        noticed.touch()
    except AssertionError:
        for _ in range(200):
            time.sleep(0 if noticed.exists() else 0.1)
        assert noticed.exists()


if __name__ == "__main__":
    rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
    torch.save(jobs([slice(25), slice(25, None)][rank], True), folder / f"{rank}.pt")
    failing(rank, folder)
