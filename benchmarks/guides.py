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
STEPS, SERIES, BATCH_SIZE, RANK = 7, 100, 20, 3


def path_distribution(loc: Tensor) -> Any:
    steps = loc.shape[-1]
    factor = pyro.param("factor", lambda: 0.01 * torch.randn(steps, RANK))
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
    count = data.shape[1]
    return [(data[:, rows], rows, count) for rows in torch.randperm(count).split(BATCH_SIZE)]


def tutorial_step(library: str, name: str, data: Tensor | None = None) -> Job:
    """One step on the next minibatch. For pyrogp it is the body of `train`'s loop."""
    pyro.clear_param_store()
    batches = minibatches(coin_data(STEPS, SERIES)[0] if data is None else data)
    if library == "NumPyro":
        return numpyro_step(name, batches)
    easyguide = pyro.contrib.easyguide if library == "Pyro" else gp.easyguide
    decorate = easyguide.easy_guide(coin_walk)
    guide = {"by hand": by_hand, "easy": decorate(easy), "amortized": decorate(amortized)}[name]
    optimizer = pyro.optim.Adam({"lr": 0.02})
    endless = cycle(batches)
    if library == "Pyro":
        svi = SVI(coin_walk, guide, optimizer, Trace_ELBO())
        return lambda: svi.step(*next(endless))
    objective = Objective(SimpleNamespace(model=coin_walk, guide=guide), Trace_ELBO())
    stepper = (CompiledStepper if library == "compiled" else Stepper)(optimizer, objective)
    return lambda: stepper.step(next(endless))


def numpyro_step(name: str, batches: list[tuple[Tensor, Tensor, int]]) -> Job:
    """The same model and guides in NumPyro, with the whole update compiled."""
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as nd

    jax.config.update("jax_enable_x64", torch.get_default_dtype() == torch.float64)

    def model(batch: Any, rows: Any) -> None:
        drift = numpyro.sample("drift", nd.LogNormal(-1.0, 0.5))
        state = 0.0
        with (
            numpyro.plate("series", BATCH_SIZE),
            numpyro.handlers.scale(scale=SERIES // BATCH_SIZE),
        ):
            for t, seen in enumerate(batch):
                state = numpyro.sample(f"state_{t}", nd.Normal(state, drift))
                numpyro.sample(f"obs_{t}", nd.Bernoulli(logits=state), obs=seen)

    def guide(batch: Any, rows: Any) -> None:
        param, positive = numpyro.param, nd.constraints.positive
        numpyro.sample("drift", nd.Delta(param("estimate", 0.3, constraint=positive)))
        if name == "amortized":
            weight = param("weight", jnp.zeros((STEPS, STEPS)))
            loc = (batch.T - 0.5) @ weight + param("bias", jnp.zeros(STEPS))
        else:
            loc = param("loc", jnp.zeros((SERIES, STEPS)))[rows]
        diagonal = param("diagonal", jnp.full(STEPS, 0.01), constraint=positive)
        factor = param("factor", jnp.full((STEPS, RANK), 0.01))
        q = nd.LowRankMultivariateNormal(loc, factor, diagonal)
        with (
            numpyro.plate("series", BATCH_SIZE),
            numpyro.handlers.scale(scale=SERIES // BATCH_SIZE),
        ):
            path = numpyro.sample("path", q, infer={"is_auxiliary": True})
            for t in range(STEPS):
                numpyro.sample(f"state_{t}", nd.Delta(path[..., t]))

    svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(0.02), numpyro.infer.Trace_ELBO())
    endless = cycle([(jnp.array(batch), jnp.array(rows)) for batch, rows, _ in batches])
    update = jax.jit(svi.update)
    state = None

    def step() -> float:
        nonlocal state
        if state is None:  # here, so that the time of a first step includes it
            state = svi.init(jax.random.key(0), *next(endless))
        state, loss = update(state, *next(endless))
        return float(loss)

    return step


def warmed(library: str, name: str) -> Job:
    step = tutorial_step(library, name)
    step()
    return step


def guide_step() -> Iterator[Row]:
    libraries = "eager", "compiled", "Pyro", "NumPyro"
    goals = ("eager", "Pyro", 1), ("compiled", "Pyro", 10), ("compiled", "NumPyro", 1)
    for name in GUIDES:
        times = race({library: partial(warmed, library, name) for library in libraries})
        for kind, peer, goal in goals:
            yield Row(f"{name}, {kind}", {"pyrogp": times[kind], peer: times[peer]}, goal)


def first_step(library: str, cache: str) -> Job:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    return tutorial_step(library, "amortized")


def compile_time() -> Iterator[Row]:
    warm = partial(tutorial_step, "eager", "amortized")
    with tempfile.TemporaryDirectory() as cache:
        for case in ("the first time ever", "in a later process"):
            ours, _ = once(partial(first_step, "compiled", cache), warm)
            theirs, _ = once(partial(first_step, "NumPyro", cache), warm)
            yield Row(case, {"pyrogp": ours, "NumPyro": theirs}, 0, "s")
