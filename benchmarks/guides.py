"""A training step of the tutorial's guides: eager, compiled, in Pyro and in NumPyro."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import pyro
import pyro.contrib.easyguide
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import Tensor
from torch.distributions import constraints

import pyrogp as gp
from benchmarks.timing import Job, Row, once, race
from pyrogp.compiling import CompiledStepper
from pyrogp.objective import Objective
from pyrogp.stepping import Stepper
from tests.oracles import coin_data, coin_walk

GUIDES = ("by hand", "easy", "amortized")


def path_distribution(loc: Tensor) -> Any:
    steps = loc.shape[-1]
    factor = pyro.param("factor", lambda: 0.01 * torch.randn(steps, 3))
    diagonal = pyro.param("diagonal", torch.full((steps,), 0.01), constraint=constraints.positive)
    return dist.LowRankMultivariateNormal(loc, factor, diagonal)


def by_hand(batch: Tensor, rows: Tensor, full_size: int) -> None:
    drift = pyro.param("drift_estimate", torch.tensor(0.3), constraint=constraints.positive)
    pyro.sample("drift", dist.Delta(drift))
    loc = pyro.param("loc", torch.zeros(full_size, len(batch)))
    with pyro.plate("series", full_size, subsample=rows):
        path = pyro.sample("path", path_distribution(loc[rows]), infer={"is_auxiliary": True})
        for t in range(len(batch)):
            pyro.sample(f"state_{t}", dist.Delta(path[..., t]))


def easy(self: Any, batch: Tensor, rows: Tensor, full_size: int) -> None:
    self.map_estimate("drift")
    group = self.group(match="state_[0-9]+")
    with self.plate("series", full_size, subsample=rows):
        loc = pyro.param("loc", torch.zeros(full_size, *group.event_shape), event_dim=1)
        group.sample("path", path_distribution(loc))


def amortized(self: Any, batch: Tensor, rows: Tensor, full_size: int) -> None:
    self.map_estimate("drift")
    group = self.group(match="state_[0-9]+")
    if not hasattr(self, "encoder"):
        self.encoder = torch.nn.Linear(len(batch), *group.event_shape)
    with self.plate("series", full_size, subsample=rows):
        group.sample("path", path_distribution(self.encoder(batch.T - 0.5)))


def minibatches(data: Tensor) -> list[tuple[Tensor, Tensor, int]]:
    return [
        (data[:, rows], rows, data.shape[1]) for rows in torch.randperm(data.shape[1]).split(20)
    ]


def tutorial_step(library: str, name: str, data: Tensor | None = None) -> Job:
    """One step on the next minibatch. For pyrogp it is the body of `train`'s loop."""
    pyro.clear_param_store()
    batches = minibatches(coin_data(7, 100)[0] if data is None else data)
    if library == "NumPyro":
        return numpyro_step(name, batches)
    decorate = (pyro.contrib if library == "Pyro" else gp).easyguide.easy_guide(coin_walk)
    guide = {"by hand": by_hand, "easy": decorate(easy), "amortized": decorate(amortized)}[name]
    optimizer, endless = pyro.optim.Adam({"lr": 0.02}), cycle(batches)
    if library == "Pyro":
        svi = SVI(coin_walk, guide, optimizer, Trace_ELBO())
        return lambda: svi.step(*next(endless))
    objective = Objective(SimpleNamespace(model=coin_walk, guide=guide), Trace_ELBO())
    stepper = (CompiledStepper if library == "compiled" else Stepper)(optimizer, objective)
    return lambda: stepper.step(next(endless))


def numpyro_step(name: str, batches: list[tuple[Tensor, Tensor, int]]) -> Job:
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as nd

    jax.config.update("jax_enable_x64", torch.get_default_dtype() == torch.float64)

    def model(batch: Any, rows: Any) -> None:
        drift, state = numpyro.sample("drift", nd.LogNormal(-1.0, 0.5)), 0.0
        with numpyro.plate("series", 20), numpyro.handlers.scale(scale=5):
            for t, seen in enumerate(batch):
                state = numpyro.sample(f"state_{t}", nd.Normal(state, drift))
                numpyro.sample(f"obs_{t}", nd.Bernoulli(logits=state), obs=seen)

    def guide(batch: Any, rows: Any) -> None:
        param, positive = numpyro.param, nd.constraints.positive
        numpyro.sample("drift", nd.Delta(param("estimate", 0.3, constraint=positive)))
        if name == "amortized":
            loc = (batch.T - 0.5) @ param("weight", jnp.zeros((7, 7))) + param("bias", jnp.zeros(7))
        else:
            loc = param("loc", jnp.zeros((100, 7)))[rows]
        diagonal = param("diagonal", jnp.full(7, 0.01), constraint=positive)
        q = nd.LowRankMultivariateNormal(loc, param("factor", jnp.full((7, 3), 0.01)), diagonal)
        with numpyro.plate("series", 20), numpyro.handlers.scale(scale=5):
            path = numpyro.sample("path", q, infer={"is_auxiliary": True})
            for t in range(7):
                numpyro.sample(f"state_{t}", nd.Delta(path[..., t]))

    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(0.02), numpyro.infer.Trace_ELBO())
    endless = cycle([(jnp.array(batch), jnp.array(rows)) for batch, rows, _ in batches])
    state, update = None, jax.jit(svi.update)

    def step() -> float:
        nonlocal state
        state = state or svi.init(jax.random.key(0), *next(endless))
        state, loss = update(state, *next(endless))
        return float(loss)

    return step


def warmed(library: str, name: str) -> Job:
    (step := tutorial_step(library, name))()
    return step


def guide_step() -> Iterator[Row]:
    for name in GUIDES:
        times = race(
            {key: partial(warmed, key, name) for key in ("eager", "compiled", "Pyro", "NumPyro")}
        )
        for kind, peer, goal in (
            ("eager", "Pyro", 1),
            ("compiled", "Pyro", 10),
            ("compiled", "NumPyro", 1),
        ):
            yield Row(f"{name}, {kind}", {"pyrogp": times[kind], peer: times[peer]}, goal)


def first_step(library: str, cache: str) -> Job:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    return tutorial_step(library, "amortized")


def compile_time() -> Iterator[Row]:
    warm = partial(tutorial_step, "eager", "amortized")
    with tempfile.TemporaryDirectory() as cache:
        for case in ("the first time ever", "in a later process"):
            libraries = {"pyrogp": "compiled", "NumPyro": "NumPyro"}
            times = {
                key: once(partial(first_step, kind, cache), warm)[0]
                for key, kind in libraries.items()
            }
            yield Row(case, times, 0, "s")
