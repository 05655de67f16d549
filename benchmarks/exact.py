"""A step of `train` on exact regression, and `conditional`."""

import statistics
from collections.abc import Iterator
from functools import partial

import gpytorch
import torch

from benchmarks import peers
from benchmarks.timing import Job, Row, added_memory, race


def training(library: str, kernel: str, size: int, width: int, steps: int) -> Job:
    X, y = peers.simulate(size, width)
    if gp := peers.PYRO_STYLE.get(library):
        model = gp.models.GPRegression(X, y, peers.pyro_kernel(gp, kernel, width))
        return partial(gp.util.train, model, num_steps=steps)
    model = peers.ExactGP(X, y, peers.gpytorch_kernel(kernel, width))
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return partial(peers.adam, model, lambda: -objective(model(X), y), steps)


def exact_step() -> Iterator[Row]:
    for size in (100, 300, 1000, 2000, 4000):
        steps = max(1, 5 * 10**5 // size**2)
        for kernel in peers.GPYTORCH_KERNELS:
            for width in (1,) if kernel in ("Periodic", "Cosine") else (1, 8):
                jobs = {
                    name: partial(training, name, kernel, size, width, steps)
                    for name in peers.LIBRARIES
                }
                yield Row(f"{kernel}, N={size}, D={width}", race(jobs, steps), goal=3)


def exact_memory() -> Iterator[Row]:
    for kernel in peers.GPYTORCH_KERNELS:
        width = 1 if kernel in ("Periodic", "Cosine") else 8
        values = {
            name: added_memory(*(partial(training, name, kernel, n, width, 2) for n in (4000, 20)))
            for name in peers.LIBRARIES
        }
        yield Row(f"{kernel}, N=4000, D={width}", values, goal=2, unit="MB")


CONDITIONALS = {  # N, M, D, latent_shape
    "small": (20, 10, 2, ()),
    "wide": (100, 20_000, 2, ()),
    "tall": (2000, 50, 2, ()),
    "square": (500, 500, 8, ()),
    "batched": (200, 1000, 2, (10,)),
    "many columns": (200, 2000, 100, ()),
}


def conditioning(library: str, shape: str, variant: str) -> Job:
    size, count, width, latent = CONDITIONALS[shape]
    gp, X, Xnew = peers.PYRO_STYLE[library], *(peers.simulate(n, width)[0] for n in (size, count))
    m, S = torch.randn(*latent, size), torch.randn(*latent, size, size).tril() / size
    return partial(
        torch.no_grad()(gp.util.conditional),
        *(Xnew, X, peers.pyro_kernel(gp, "Matern52", width), m),
        None if variant == "known f" else S,
        whiten=variant == "whitened",
        jitter=1e-6 if X.dtype == torch.float64 else 1e-3,
    )


def conditional() -> Iterator[Row]:
    rows = []
    for shape, (size, count, width, _) in CONDITIONALS.items():
        for variant in ("known f", "q(f)", "whitened"):
            jobs = {name: partial(conditioning, name, shape, variant) for name in peers.PYRO_STYLE}
            rows.append(Row(f"{shape} (N={size}, M={count}, D={width}), {variant}", race(jobs), 1))
            yield rows[-1]
    means = {name: statistics.geometric_mean(row.values[name] for row in rows) for name in jobs}
    yield Row("geometric mean", means, goal=2)
