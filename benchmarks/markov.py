"""MarkovGuide against the exact answer, NUTS and Pyro's guides, and as the data grow."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from torch import Tensor

import pyrogp as gp
from benchmarks import guides
from benchmarks.timing import Job, Row, once
from pyrogp.easyguide import GaussMarkov, MarkovGuide, easy_guide, skip_missing
from tests.oracles import coin_data, coin_evidence, coin_walk


def fitting(model: Any, match: str, *args: Any) -> Job:
    """The fitted drift, or False if the fit does not converge."""
    guide = MarkovGuide(model, match)
    return lambda: gp.fit(guide, *args).converged and guide.drift.item()


def epochs(data: Tensor, count: int) -> Job:
    """Pyro's training of the tutorial's amortized guide, with five minibatches to an epoch."""
    step = guides.tutorial_step("Pyro", "amortized", data)
    return lambda: [step() for _ in range(5 * count)]


def nats_short(args: tuple[Any, ...]) -> float:
    """How far the ELBO is below the exact evidence, by Pyro's own estimate from 20,000 draws."""
    guide = MarkovGuide(coin_walk)
    gp.fit(guide, *args)
    elbo = Trace_ELBO(1000, max_plate_nesting=1, vectorize_particles=True)
    with torch.no_grad():
        evidence = coin_evidence(args[0])[0]
        return evidence + np.mean([elbo.loss(coin_walk, guide, *args) for _ in range(20)])


def markov_fit() -> Iterator[Row]:
    warm = partial(fitting, coin_walk, "state", *coin_data(5, 10))
    for steps, drift in ((7, None), (50, 0.38), (50, None)):
        for seed in range(5):
            pyro.set_rng_seed(seed)
            args = coin_data(steps, 100, drift)
            seconds, found = once(partial(fitting, coin_walk, "state", *args), warm)
            times = {"pyrogp": seconds}
            if steps == 7:  # as in the tutorial
                times["Pyro"], _ = once(partial(epochs, args[0], 101), partial(epochs, args[0], 1))
            case = f"{steps} steps, drift {found:.2f}: {nats_short(args):.2f} nats short"
            yield Row(case, times, 10, "s")


def one_site(data: Tensor) -> None:
    """The same walk as `coin_walk`, with all its steps in one site."""
    drift = pyro.sample("drift", dist.LogNormal(-1.0, 0.5))
    with pyro.plate("series", len(data)):
        state = pyro.sample("state", GaussMarkov(torch.zeros(data.shape[1]), drift[..., None]))
        pyro.sample("obs", dist.Bernoulli(logits=state).to_event(1), obs=data)


def markov_scaling() -> Iterator[Row]:
    warm = partial(fitting, coin_walk, "state", *coin_data(5, 10))
    for steps, series in ((10, 100), (10, 1000), (10, 10_000), (100, 100), (1000, 100)):
        pyro.set_rng_seed(0)
        drift = 0.38 * (10 / steps) ** 0.5  # so that every walk goes about as far
        args = coin_data(steps, series, drift)
        makers = {
            "a loop": partial(fitting, coin_walk, "state", *args),
            "one site": partial(fitting, one_site, "state", args[0].T),
        }
        for kind, make in makers.items():
            seconds, converged = once(make, warm)
            assert converged
            case = f"{series:,} series of {steps:,} steps, as {kind}"
            yield Row(case, {"pyrogp": seconds}, 0, "s")


def observation(kind: str, state: Any, d: Any, xp: Any) -> Any:
    """Its distribution, from the distributions `d` and the array functions `xp` of a library."""
    if kind == "Student-t":
        return d.StudentT(3.0, state, 0.4)
    if kind == "stochastic volatility":
        return d.Normal(0.0, xp.exp(state / 2))
    log_rate = state[..., 0] if kind == "two-dimensional" else state
    return d.Poisson(xp.exp(1 + log_rate))


def chain_model(kind: str, y: Any, ppl: Any = pyro, d: Any = dist, xp: Any = torch) -> list[Any]:
    """Five series of twenty steps. It runs in Pyro and in NumPyro."""
    drift = ppl.sample("drift", d.LogNormal(-1.0, 0.5))
    state = xp.zeros(2) if kind == "two-dimensional" else 0.0
    seen = []
    with ppl.plate("series", 5):
        for t in range(20):
            if kind == "two-dimensional":
                loc = state @ xp.asarray([[0.8, 0.4], [-0.4, 0.8]])
                step = d.Normal(loc, drift[..., None]).to_event(1)
            else:
                step = d.Normal(0.95 * state, drift)
            state = ppl.sample(f"state_{t}", step)
            seen.append(ppl.sample(f"y_{t}", observation(kind, state, d, xp), obs=y[t]))
    return seen


def _moments(draws: dict[str, Any]) -> np.ndarray:
    """The means of all the states, and their standard deviations."""
    states = np.stack([np.asarray(draws[f"state_{t}"]) for t in range(20)], 1)
    return np.stack([states.mean(0).ravel(), states.std(0).ravel()])


def nuts(kind: str, y: Tensor) -> Job:
    import jax
    import numpyro

    model = partial(chain_model, kind, y.numpy(), numpyro, numpyro.distributions, jax.numpy)
    sampler = numpyro.infer.NUTS(model, target_accept_prob=0.9)
    mcmc = numpyro.infer.MCMC(sampler, num_warmup=1000, num_samples=20_000, progress_bar=False)

    def job() -> np.ndarray:
        mcmc.run(jax.random.key(0))
        return _moments(mcmc.get_samples())

    return job


def slowing_adam(steps: int) -> Any:
    """Its rate falls to a twentieth over so many steps."""
    return pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.05 ** (1 / steps)})


AUTOGUIDES = {
    "AutoNormal": autoguide.AutoNormal,
    "AutoGaussian": autoguide.AutoGaussian,
    "AutoLowRank": autoguide.AutoLowRankMultivariateNormal,
}


def approximating(name: str, kind: str, y: Tensor, steps: int) -> Job:
    """The moments under pyrogp's guide, or under one of Pyro's after so many steps."""
    pyro.clear_param_store()
    model = partial(chain_model, kind, y)
    guide = MarkovGuide(model, others="gaussian") if name == "pyrogp" else AUTOGUIDES[name](model)
    svi = SVI(model, guide, slowing_adam(steps), Trace_ELBO())

    def job() -> np.ndarray:
        if name == "pyrogp":
            gp.fit(guide)
        else:
            for _ in range(steps):
                svi.step()
        with torch.no_grad(), pyro.plate("draws", 10_000, dim=-2):
            return _moments(guide())

    return job


def markov_accuracy() -> Iterator[Row]:
    """Root-mean-square errors against NUTS, in its standard deviations."""
    for kind in ("Poisson", "Student-t", "stochastic volatility", "two-dimensional"):
        pyro.set_rng_seed(0)
        y = torch.stack(chain_model(kind, [None] * 20))
        _, truth = once(partial(nuts, kind, y), partial(approximating, "AutoNormal", kind, y, 1))
        times, mean_errors, sd_errors = {}, {}, {}
        for name in ("pyrogp", *AUTOGUIDES):
            make = partial(approximating, name, kind, y)
            times[name], moments = once(partial(make, 1000), partial(make, 1))
            errors = (moments - truth) / truth[1]
            mean_errors[name], sd_errors[name] = np.sqrt(np.mean(errors**2, axis=1))
        yield Row(f"{kind}: error of the means", mean_errors, 1, "")
        yield Row(f"{kind}: error of the deviations", sd_errors, 1, "")
        yield Row(f"{kind}: seconds", times, 1, "")


@skip_missing
def visits(y: Tensor) -> None:
    """A random walk from a personal level, with a shared trend. `y` is visits × people."""
    state = pyro.sample("level", dist.Normal(0.0, 3.0))
    trend = pyro.sample("trend", dist.Normal(0.0, 1.0))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    drift = pyro.sample("drift", dist.LogNormal(-1.0, 0.5))
    with pyro.plate("people", y.shape[1]):
        for t, seen in enumerate(y):
            state = pyro.sample(f"state_{t}", dist.Normal(state, drift if t else spread))
            pyro.sample(f"y_{t}", dist.Bernoulli(logits=state + trend * t), obs=seen)


def encoded(self: Any, y: Tensor) -> None:
    """The tutorial's amortized guide, for `visits`."""
    self.group(match="level|trend|spread|drift").map_estimate()
    if not hasattr(self, "encoder"):
        self.encoder = torch.nn.Linear(len(y), len(y))
    loc = self.encoder((y.T - 0.5).nan_to_num())
    self.group(match="state").sample("path", guides.path_distribution(loc))


def last_visit(name: str, table: Tensor, steps: int) -> Job:
    """The log loss on each person's last visit, which the fit does not see."""
    pyro.clear_param_store()
    people = torch.arange(table.shape[1])
    last = (~table.isnan() * torch.arange(len(table))[:, None]).argmax(0)
    y = table.clone()
    y[last, people] = math.nan
    guide = MarkovGuide(visits) if name == "pyrogp" else easy_guide(visits)(encoded)

    def job() -> float:
        if name == "pyrogp":
            assert gp.fit(guide, y).converged
        else:
            gp.train(guide, slowing_adam(steps), batches=[(y,)], num_steps=steps)
        draws = Predictive(visits, guide=guide, num_samples=4000, parallel=True)(y)
        logits = torch.stack([draws[f"state_{t}"] + t * draws["trend"] for t in range(len(y))])
        chances = logits.sigmoid().mean(1)[last, people]
        return -dist.Bernoulli(chances).log_prob(table[last, people]).mean().item()

    return job


def binary_panels(folder: Path) -> Iterator[Row]:
    for name, time, outcome in (("toenail", "visit", "severe"), ("ohio", "age", "wheeze")):
        frame = pd.read_csv(folder / f"{name}.csv").pivot_table(outcome, time, "subject")
        table = torch.tensor(frame.to_numpy(), dtype=torch.get_default_dtype())
        times, losses = {}, {}
        for guide in ("pyrogp", "amortized"):
            make = partial(last_visit, guide, table)
            times[guide], losses[guide] = once(partial(make, 3000), partial(make, 1))
        yield Row(f"{name}: log loss", losses, 0, "")
        yield Row(f"{name}: seconds", times, 0, "")
