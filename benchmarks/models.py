"""Training and prediction with the sparse and variational models, and a NUTS gradient."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gpytorch
import pyro.distributions as dist
import torch
from pyro.infer.mcmc.util import initialize_model
from pyro.nn import PyroSample
from pyro.ops.integrator import potential_grad
from torch import Tensor

from benchmarks import peers
from benchmarks.timing import Job, Row, race

KERNEL, WIDTH = "Matern52", 4


def build(
    library: str, kind: str, size: int, inducing: int, whiten: bool
) -> tuple[Any, Tensor, Tensor]:
    X, y = peers.simulate(size, WIDTH)
    Xu, gp = X[:inducing].clone() + 0.01, peers.PYRO_STYLE.get(library)
    y = (y > 0).to(X) if kind.startswith("Variational") else y
    if gp is None and kind.startswith("Variational"):
        return (
            peers.VariationalGP(Xu if inducing else X, KERNEL, whiten=whiten, learn=inducing > 0),
            X,
            y,
        )
    if gp is None:
        return peers.gpytorch_regression(X, y, KERNEL, Xu if inducing else None), X, y
    arguments = [X, y, peers.pyro_kernel(gp, KERNEL, WIDTH), *([Xu] if inducing else [])]
    if kind.startswith("Variational"):
        return getattr(gp.models, kind)(*arguments, gp.likelihoods.Binary(), whiten=whiten), X, y
    return getattr(gp.models, kind)(*arguments), X, y


def training(library: str, steps: int, *case: Any) -> Job:
    model, X, y = build(library, *case)
    if gp := peers.PYRO_STYLE.get(library):
        return partial(gp.util.train, model, num_steps=steps)
    if isinstance(model, peers.VariationalGP):
        return partial(peers.adam, model, partial(model.loss, X, y), steps)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return partial(peers.adam, model, lambda: -objective(model(X), y), steps)


def step(make: Callable[..., Job], libraries: Any, work: int, *case: Any) -> dict[str, float]:
    steps = max(2, 2 * 10**6 // work)
    return race({name: partial(make, name, steps, *case) for name in libraries}, steps)


def sparse_step() -> Iterator[Row]:
    for size in (2000, 20_000, 100_000):
        for inducing in (50, 200, 500):
            case = "SparseGPRegression", size, inducing, False
            yield Row(
                f"N={size}, M={inducing}",
                step(training, peers.LIBRARIES, size * inducing, *case),
                3,
            )


def latent_training(library: str, steps: int, size: int, inducing: int) -> Job:
    gp, X, y = peers.PYRO_STYLE[library], torch.randn(size, 2), torch.randn(20, size)
    kernel = peers.pyro_kernel(gp, KERNEL, 2)
    if inducing:
        base = gp.models.SparseGPRegression(X, y, kernel, X[:inducing].clone())
    else:
        base = gp.models.GPRegression(X, y, kernel)
    return partial(gp.util.train, gp.models.GPLVM(base), num_steps=steps)


def variational_step() -> Iterator[Row]:
    for size, inducing in [(200, 0), (1000, 0), (500, 50), (2000, 100), (1000, 500), (20_000, 200)]:
        kind = "VariationalSparseGP" if inducing else "VariationalGP"
        for whiten in (False, True):
            label = f"{kind}, N={size}" + f", M={inducing}" * bool(inducing) + ", whitened" * whiten
            work = size * (inducing or size)
            yield Row(label, step(training, peers.LIBRARIES, work, kind, size, inducing, whiten), 2)
    for size, inducing in [(300, 0), (500, 32), (5000, 100)]:
        label = f"GPLVM, 20 outputs, N={size}" + f", M={inducing}" * bool(inducing)
        yield Row(
            label,
            step(latent_training, peers.PYRO_STYLE, size * (inducing or size), size, inducing),
            2,
        )


def predicting(library: str, count: int, *case: Any) -> Job:
    model, Xnew = build(library, *case)[0], peers.simulate(count, WIDTH)[0]
    model.eval()

    @torch.no_grad()
    def job() -> Any:
        if library in peers.PYRO_STYLE:
            return model(Xnew)
        # fast_pred_var turns on GPyTorch's cache for variances, which is exact at these settings.
        with peers.exactly(model), gpytorch.settings.fast_pred_var():
            prediction = model(Xnew)
            return prediction.mean, prediction.variance

    job()  # which warms the caches
    return job


def prediction() -> Iterator[Row]:
    for kind, size, inducing in [
        ("GPRegression", 1000, 0),
        ("SparseGPRegression", 10_000, 200),
        ("VariationalSparseGP", 10_000, 200),
    ]:
        ours, best = [], []
        for count in (1, 10, 100, 1000, 10_000):
            case = count, kind, size, inducing, True
            times = race({name: partial(predicting, name, *case) for name in peers.LIBRARIES})
            ours.append(times["pyrogp"])
            best.append(min(times["Pyro"], times["GPyTorch"]))
            yield Row(f"{kind}, N={size}, {count} new", times, 1)
        means = {
            "pyrogp": statistics.geometric_mean(ours),
            "best peer": statistics.geometric_mean(best),
        }
        yield Row(f"{kind}, geometric mean", means, 2)


def potential(library: str) -> Job:
    model = build(library, "GPRegression", 500, 0, False)[0]
    model.kernel.lengthscale = PyroSample(dist.LogNormal(torch.zeros(WIDTH), 1.0).to_event(1))
    model.kernel.variance, model.noise = (PyroSample(dist.LogNormal(0.0, 1.0)) for _ in range(2))
    start, function, *_ = initialize_model(model.model)
    return partial(potential_grad, function, start)


def nuts_gradient() -> Iterator[Row]:
    yield Row(
        "GPRegression, N=500",
        race({name: partial(potential, name) for name in peers.PYRO_STYLE}),
        2,
    )
