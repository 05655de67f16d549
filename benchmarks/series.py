"""StateSpaceGP against celerite2 and Pyro's own state-space model, and at full size."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pyro.contrib.timeseries import IndependentMaternGP
from torch import Tensor

import pyrogp as gp
from benchmarks.timing import Job, Row, added_memory, once, race
from pyrogp.kernels import Constant, Exponential, Matern32, Periodic
from pyrogp.models import StateSpaceGP


def simulate(size: int) -> tuple[Tensor, Tensor]:
    """Irregular times, ten to a lengthscale."""
    t = (0.2 * torch.rand(size, dtype=torch.float64)).cumsum(0)
    return t, t.sin() + 0.3 * torch.randn_like(t)


def our_model(size: int, terms: int) -> StateSpaceGP:
    kernel = sum(Matern32(1, lengthscale=2.0**i) for i in range(terms))
    return StateSpaceGP(*simulate(size), kernel)


def celerite_kernel(terms: int) -> object:
    from celerite2.terms import Matern32Term, TermSum

    return TermSum(*(Matern32Term(sigma=1.0, rho=2.0**i) for i in range(terms)))


def celerite_step(size: int, terms: int) -> Job:
    """Its matrices, value and reverse pass, into arrays that are allocated once."""
    from celerite2 import backprop

    t, y = (part.numpy() for part in simulate(size))
    kernel = celerite_kernel(terms)
    J = 2 * terms  # the size of the state; this and the other letters are celerite2's
    noise = np.ones(size)
    Y = y[:, None].copy()
    c, a, U, V = kernel.get_celerite_matrices(t, noise)
    d, W, S, Z, F = (np.zeros((size, *shape)) for shape in ((), (J,), (J, J), (1,), (J, 1)))
    to_t, to_c, to_a, to_U, to_V, to_W, to_Y = map(np.zeros_like, (t, c, a, U, V, W, Y))

    def step() -> float:
        kernel.get_celerite_matrices(t, noise, c=c, a=a, U=U, V=V)
        backprop.factor_fwd(t, c, a, U, V, d, W, S)
        backprop.solve_lower_fwd(t, c, U, W, Y, Z, F)
        alpha = Z[:, 0] / d
        backprop.solve_lower_rev(t, c, U, W, Y, Z, F, -alpha[:, None], to_t, to_c, to_U, to_W, to_Y)
        to_d = (alpha**2 - 1 / d) / 2
        backprop.factor_rev(t, c, a, U, V, d, W, S, to_d, to_W, to_t, to_c, to_a, to_U, to_V)
        return -(np.sum(alpha * Z[:, 0]) + np.log(d).sum()) / 2

    return step


def stepping(library: str, size: int, terms: int, steps: int) -> Job:
    if library == "pyrogp":
        return partial(gp.train, our_model(size, terms), num_steps=steps)
    if library == "celerite2":
        step = celerite_step(size, terms)
        return lambda: [step() for _ in range(steps)]
    model = IndependentMaternGP(dt=0.1)
    _, y = simulate(size)
    return lambda: [model.log_prob(y[:, None]).sum().backward() for _ in range(steps)]


def series_step() -> Iterator[Row]:
    for size, terms in ((10**4, 1), (10**5, 1), (10**6, 1), (10**5, 2), (10**5, 4), (10**5, 16)):
        steps = max(1, 10**6 // size // terms**2)
        libraries = "pyrogp", "celerite2"
        makers = {name: partial(stepping, name, size, terms, steps) for name in libraries}
        times = race(makers, steps)
        yield Row(f"N={size:,}, state of {2 * terms}", times, 2)
        if terms == 1:
            pyro = race({"Pyro": partial(stepping, "Pyro", size, 1, 1)})
            yield Row(f"N={size:,}, against Pyro", {"pyrogp": times["pyrogp"], **pyro}, 20)


def predicting(library: str, size: int) -> Job:
    t, y = simulate(size)
    new = (t[-1] * torch.rand(1000, dtype=t.dtype)).sort().values
    if library == "pyrogp":
        return torch.no_grad()(partial(StateSpaceGP(t, y, Matern32(1)), new))
    from celerite2 import GaussianProcess

    process = GaussianProcess(celerite_kernel(1), t.numpy(), diag=np.ones(size))
    # Its memory grows with the product of the two counts, so it takes the new times in blocks.
    blocks = new.split(max(1, 10**8 // 2 // size))
    return lambda: [process.predict(y.numpy(), block.numpy(), return_var=True) for block in blocks]


def series_prediction() -> Iterator[Row]:
    for size in (10**4, 10**5, 10**6):
        theirs = partial(predicting, "celerite2")
        seconds, _ = once(partial(theirs, size), partial(theirs, 100))
        times = race({"pyrogp": partial(predicting, "pyrogp", size)})
        yield Row(f"N={size:,}", times | {"celerite2": 1e3 * seconds}, 100)


def whole_fit(size: int, counts: bool) -> Job:
    t, y = simulate(size)
    likelihood = None
    if counts:
        y = torch.poisson(t.sin().exp())
        likelihood = gp.likelihoods.Poisson()

    def job() -> Tensor:
        model = StateSpaceGP(t, y, Matern32(1), likelihood)
        assert gp.fit(model).converged
        return model.predict(t[:: size // 1000]).mean.sum()

    return job


FIRST_CALL = """
import time, torch, pyrogp as gp
start = time.perf_counter()
model = gp.models.StateSpaceGP(torch.rand(100), torch.rand(100), gp.kernels.Matern32(1))
gp.train(model, num_steps=1)
print(time.perf_counter() - start)
"""


def alone(case: str, value: float) -> Row:
    """A figure that has no peer."""
    return Row(case, {"pyrogp": value}, 0, "")


def series_scale() -> Iterator[Row]:
    warm = partial(whole_fit, 1000, counts=False)
    large = partial(whole_fit, 10**7, counts=False)
    counts = partial(whole_fit, 10**6, counts=True)
    yield alone("fit and predict ten million points: MB added", added_memory(large, warm))
    yield alone("the same: seconds", once(large, warm)[0])
    yield alone("a million Poisson counts: seconds", once(counts, warm)[0])
    first = float(subprocess.check_output([sys.executable, "-c", FIRST_CALL]))
    yield alone("the first step of a new process: seconds", first)


def electricity(path: Path, rows: int | None) -> Job:
    """Half-hourly demand, with a daily and a weekly season."""
    demand = torch.tensor(pd.read_csv(path, nrows=rows)["demand"].to_numpy())
    days = torch.arange(len(demand)).double() / 48
    day = Periodic(1, variance=1.0, lengthscale=0.5, period=1.0).fix() * Exponential(1)
    week = Periodic(1, variance=1.0, lengthscale=0.3, period=7.0).fix() * Exponential(1)
    model = StateSpaceGP(days, demand, Constant(1) + Matern32(1) + Exponential(1) + day + week)
    return lambda: gp.fit(model).converged


def coal(folder: Path) -> np.ndarray:
    """The mean log density of each fold's held-out counts."""
    year, count = torch.tensor(pd.read_csv(folder / "coal.csv").to_numpy()).T
    scores = []
    for _, fold in pd.read_csv(folder / "splits/coal.csv.gz").groupby("split"):
        held = torch.tensor(fold["row"].to_numpy())
        seen = count.index_fill(0, held, torch.nan)
        model = StateSpaceGP(year, seen, gp.kernels.Matern52(1), gp.likelihoods.Poisson())
        assert gp.fit(model).converged
        scores.append(model.predict(year[held]).log_prob(count[held]).mean().item())
    return np.array(scores)


def series_fit(folder: Path) -> Iterator[Row]:
    make = partial(electricity, folder / "vic_elec.csv.gz")
    seconds, converged = once(partial(make, None), partial(make, 50))
    assert converged
    yield alone("vic_elec: seconds to fit", seconds)
    scores = coal(folder)
    case = f"coal: held-out log density (sd {scores.std(ddof=1):.2f} over folds)"
    yield alone(case, scores.mean())
