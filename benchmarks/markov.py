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
    guide = MarkovGuide(model, match)
    return lambda: gp.fit(guide, *args).converged and guide.drift.item()


def epochs(data: Tensor, count: int) -> Job:
    step = guides.tutorial_step("Pyro", "amortized", data)
    return lambda: [step() for _ in range(5 * count)]


def nats_short(args: tuple[Any, ...]) -> float:
    """By Pyro's own estimate of the ELBO, from 20,000 draws."""
    gp.fit(guide := MarkovGuide(coin_walk), *args)
    elbo = Trace_ELBO(1000, max_plate_nesting=1, vectorize_particles=True)
    with torch.no_grad():
        return coin_evidence(args[0])[0] + np.mean(
            [elbo.loss(coin_walk, guide, *args) for _ in range(20)]
        )


def markov_fit() -> Iterator[Row]:
    warm = partial(fitting, coin_walk, "state", *coin_data(5, 10))
    for steps, drift in ((7, None), (50, 0.38), (50, None)):
        for seed in range(5):
            pyro.set_rng_seed(seed)
            args = coin_data(steps, 100, drift)
            seconds, found = once(partial(fitting, coin_walk, "state", *args), warm)
            times = {"pyrogp": seconds}
            if steps == 7:
                times["Pyro"] = once(partial(epochs, args[0], 101), partial(epochs, args[0], 1))[0]
            yield Row(
                f"{steps} steps, drift {found:.2f}: {nats_short(args):.2f} nats short",
                times,
                10,
                "s",
            )


def one_site(data: Tensor) -> None:
    drift = pyro.sample("drift", dist.LogNormal(-1.0, 0.5))
    with pyro.plate("series", len(data)):
        state = pyro.sample("state", GaussMarkov(torch.zeros(data.shape[1]), drift[..., None]))
        pyro.sample("obs", dist.Bernoulli(logits=state).to_event(1), obs=data)


def markov_scaling() -> Iterator[Row]:
    warm = partial(fitting, coin_walk, "state", *coin_data(5, 10))
    for steps, series in ((10, 100), (10, 1000), (10, 10_000), (100, 100), (1000, 100)):
        pyro.set_rng_seed(0)
        args = coin_data(steps, series, 0.38 * (10 / steps) ** 0.5)
        for kind, call in (
            ("a loop", (coin_walk, "state", *args)),
            ("one site", (one_site, "state", args[0].T)),
        ):
            seconds, converged = once(partial(fitting, *call), warm)
            assert converged
            yield Row(
                f"{series:,} series of {steps:,} steps, as {kind}", {"pyrogp": seconds}, 0, "s"
            )


def chain_model(kind: str, y: Any, ppl: Any = pyro, d: Any = dist, xp: Any = torch) -> list[Any]:
    """Five series of twenty steps. It runs in Pyro and in NumPyro."""
    drift, seen = ppl.sample("drift", d.LogNormal(-1.0, 0.5)), []
    state = xp.zeros(2) if kind == "two-dimensional" else 0.0
    with ppl.plate("series", 5):
        for t in range(20):
            if kind == "two-dimensional":
                loc = state @ xp.asarray([[0.8, 0.4], [-0.4, 0.8]])
                state = ppl.sample(f"state_{t}", d.Normal(loc, drift[..., None]).to_event(1))
                fn = d.Poisson(xp.exp(1 + state[..., 0]))
            else:
                state = ppl.sample(f"state_{t}", d.Normal(0.95 * state, drift))
                fn = {
                    "Poisson": lambda z: d.Poisson(xp.exp(1 + z)),
                    "Student-t": lambda z: d.StudentT(3.0, z, 0.4),
                    "stochastic volatility": lambda z: d.Normal(0.0, xp.exp(z / 2)),
                }[kind](state)
            seen.append(ppl.sample(f"y_{t}", fn, obs=y[t]))
    return seen


def _moments(draws: dict[str, Any]) -> np.ndarray:
    states = np.stack([np.asarray(draws[f"state_{t}"]) for t in range(20)], 1)
    return np.stack([states.mean(0).ravel(), states.std(0).ravel()])


def nuts(kind: str, y: Tensor) -> Job:
    import jax
    import numpyro

    model = partial(chain_model, kind, y.numpy(), numpyro, numpyro.distributions, jax.numpy)
    sampler = numpyro.infer.NUTS(model, target_accept_prob=0.9)
    mcmc = numpyro.infer.MCMC(sampler, num_warmup=1000, num_samples=20_000, progress_bar=False)
    return lambda: mcmc.run(jax.random.key(0)) or _moments(mcmc.get_samples())


def approximating(name: str, kind: str, y: Tensor, steps: int) -> Job:
    pyro.clear_param_store()
    model = partial(chain_model, kind, y)
    guide = (
        MarkovGuide(model, others="gaussian")
        if name == "pyrogp"
        else getattr(autoguide, name)(model)
    )
    svi = SVI(
        model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.05 ** (1 / steps)}), Trace_ELBO()
    )

    def job() -> np.ndarray:
        if name == "pyrogp":
            gp.fit(guide)
        for _ in range(0 if name == "pyrogp" else steps):
            svi.step()
        with torch.no_grad(), pyro.plate("draws", 10_000, dim=-2):
            return _moments(guide())

    return job


def markov_accuracy() -> Iterator[Row]:
    for kind in ("Poisson", "Student-t", "stochastic volatility", "two-dimensional"):
        pyro.set_rng_seed(0)
        y = torch.stack(chain_model(kind, [None] * 20))
        mean, sd = once(partial(nuts, kind, y), partial(approximating, "AutoNormal", kind, y, 1))[1]
        runs = {
            name: once(*(partial(approximating, name, kind, y, steps) for steps in (1000, 1)))
            for name in ("pyrogp", "AutoNormal", "AutoLowRankMultivariateNormal", "AutoGaussian")
        }
        runs["AutoLowRank"] = runs.pop("AutoLowRankMultivariateNormal")
        for i, (what, truth) in enumerate((("means", mean), ("deviations", sd))):
            errors = {
                name: np.sqrt(np.mean(((run[1][i] - truth) / sd) ** 2))
                for name, run in runs.items()
            }
            yield Row(f"{kind}: error of the {what}", errors, 1, "")
        yield Row(f"{kind}: seconds", {name: run[0] for name, run in runs.items()}, 1, "")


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
    self.group(match="level|trend|spread|drift").map_estimate()
    if not hasattr(self, "encoder"):
        self.encoder = torch.nn.Linear(len(y), len(y))
    self.group(match="state").sample(
        "path", guides.path_distribution(self.encoder((y.T - 0.5).nan_to_num()))
    )


def last_visit(name: str, table: Tensor, steps: int) -> Job:
    """The log loss on each person's last visit, which the fit does not see."""
    pyro.clear_param_store()
    people, y = torch.arange(table.shape[1]), table.clone()
    last = (~table.isnan() * torch.arange(len(table))[:, None]).argmax(0)
    y[last, people] = math.nan
    guide = MarkovGuide(visits) if name == "pyrogp" else easy_guide(visits)(encoded)

    def job() -> float:
        if name == "pyrogp":
            assert gp.fit(guide, y).converged
        else:
            optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.05 ** (1 / steps)})
            gp.train(guide, optimizer, batches=[(y,)], num_steps=steps)
        draws = Predictive(visits, guide=guide, num_samples=4000, parallel=True)(y)
        logits = torch.stack([draws[f"state_{t}"] + t * draws["trend"] for t in range(len(y))])
        chances = logits.sigmoid().mean(1)[last, people]
        return -dist.Bernoulli(chances).log_prob(table[last, people]).mean().item()

    return job


def binary_panels(folder: Path) -> Iterator[Row]:
    for name, columns in (
        ("toenail", ("visit", "subject", "severe")),
        ("ohio", ("age", "subject", "wheeze")),
    ):
        frame = pd.read_csv(folder / f"{name}.csv").pivot_table(columns[2], columns[0], columns[1])
        table = torch.tensor(frame.to_numpy(), dtype=torch.get_default_dtype())
        runs = {
            key: once(*(partial(last_visit, key, table, n) for n in (3000, 1)))
            for key in ("pyrogp", "amortized")
        }
        yield Row(f"{name}: log loss", {key: run[1] for key, run in runs.items()}, 0, "")
        yield Row(f"{name}: seconds", {key: run[0] for key, run in runs.items()}, 0, "")
