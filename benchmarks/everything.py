"""Each model through each way of calling it, at sizes that nothing was tuned on."""

import compileall
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

import gpytorch
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.mcmc.util import initialize_model
from pyro.nn import PyroSample
from pyro.ops.integrator import potential_grad
from torch import Tensor

import pyrogp
from benchmarks import peers, series
from benchmarks.timing import Job, Row, race

# The points and the inducing points, when small and when large.
SIZES = {
    "exact": ((37, 0), (1300, 0)),
    "sparse": ((170, 11), (7000, 130)),
    "variational": ((37, 0), (600, 0)),
    "sparse variational": ((170, 11), (7000, 130)),
}
CLASSES = {
    "exact": "GPRegression",
    "sparse": "SparseGPRegression",
    "variational": "VariationalGP",
    "sparse variational": "VariationalSparseGP",
}
WAYS = ("train", "SVI.step", "NUTS gradient", "model(Xnew)", "predict", "sample")


def own_matrix(X: Tensor, Z: Tensor, variance: Tensor, lengthscale: Tensor) -> Tensor:
    return variance / (1 + ((X.unsqueeze(-2) - Z.unsqueeze(-3)) / lengthscale).square().sum(-1))


def kernel_of(gp: ModuleType, kind: str) -> Any:
    class Own(gp.kernels.Isotropy):
        def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
            if diag:
                return self._diag(X)
            return own_matrix(X, X if Z is None else Z, self.variance, self.lengthscale)

    k = gp.kernels
    return Own(3) if kind == "own" else k.Sum(k.Product(k.RBF(3), k.Matern32(3)), k.Linear(3))


def gpytorch_kernel(kind: str) -> Any:
    k = gpytorch.kernels

    class Own(k.Kernel):
        has_lengthscale = True

        def forward(self, X: Tensor, Z: Tensor, diag: bool = False, **_: Any) -> Tensor:
            if diag:
                return X.new_ones(X.shape[:-1])
            return own_matrix(X, Z, X.new_ones(()), self.lengthscale.squeeze())

    if kind == "own":
        return k.ScaleKernel(Own())
    return k.ScaleKernel(k.RBFKernel() * k.MaternKernel(1.5)) + k.LinearKernel()


def model_of(gp: ModuleType, name: str, kind: str, size: int, inducing: int) -> Any:
    X, y = peers.simulate(size, 3)
    more = [X[:inducing].clone()] if inducing else []
    if "variational" in name:
        y, more = (y > 0).to(y), [*more, gp.likelihoods.Binary()]
    jitter = 1e-6 if X.dtype == torch.float64 else 1e-4  # with less, Pyro fails in float32
    return getattr(gp.models, CLASSES[name])(X, y, kernel_of(gp, kind), *more, jitter=jitter)


@torch.no_grad()
def ask_pyro(model: Any, way: str, Xnew: Tensor) -> Any:
    """What stands for `predict` and for sampling there."""
    if way == "sample":
        loc, cov = model(Xnew, full_cov=True)
        cov = cov + 1e-3 * torch.eye(len(Xnew))
        return dist.MultivariateNormal(loc, cov, validate_args=False).sample((20,))
    if "likelihood" in model._modules:
        return model.likelihood(*model(Xnew))
    return model(Xnew, noiseless=False)


def pyro_style(library: str, name: str, way: str, kind: str, size: int, inducing: int) -> Job:
    pyro.clear_param_store()
    gp = peers.PYRO_STYLE[library]
    model, Xnew = model_of(gp, name, kind, size, inducing), peers.simulate(90, 3)[0]
    if way == "train":
        return partial(gp.util.train, model, num_steps=10)
    if way == "SVI.step":
        optimizer = pyro.optim.Adam({"lr": 0.01})
        return SVI(model.model, model.guide, optimizer, TraceMeanField_ELBO()).step
    if way == "NUTS gradient":
        first = model.kernel if kind == "own" else model.kernel.kern0.kern0
        model.noise = first.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
        start, potential, *_ = initialize_model(model.model)
        return partial(potential_grad, potential, start)
    if way == "model(Xnew)":
        return partial(model, Xnew)
    if library == "Pyro":
        return partial(ask_pyro, model, way, Xnew)
    if way == "predict":
        return lambda: model.predict(Xnew).mean
    posterior = model.posterior()
    return lambda: posterior(Xnew).sample((20,))


def in_gpytorch(name: str, way: str, kind: str, size: int, inducing: int) -> Job:
    (X, y), Xnew = peers.simulate(size, 3), peers.simulate(90, 3)[0]
    if "variational" in name:
        model = peers.VariationalGP(
            X[: inducing or size], "RBF", whiten=False, learn=bool(inducing)
        )
        model.kernel, loss = gpytorch_kernel(kind), partial(model.loss, X, (y > 0).to(y))
    else:
        model = peers.ExactGP(X, y, gpytorch_kernel(kind))
        if inducing:
            model.kernel = gpytorch.kernels.InducingPointKernel(
                model.kernel, X[:inducing].clone(), model.likelihood
            )
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        loss = lambda: -evidence(model(X), y)  # noqa: E731
    if way == "train":
        return partial(peers.adam, model, loss, 10)

    @torch.no_grad()
    def ask() -> Any:
        with peers.exactly(model):
            belief = model(Xnew)
            return (
                belief.sample(torch.Size([20]))
                if way == "sample"
                else belief.mean + belief.variance
            )

    model.eval()
    return ask


def every_way() -> Iterator[Row]:
    """Each pair of a model and a way gets both sizes, both dtypes and both kinds of kernel."""
    before = torch.get_default_dtype()
    for (i, name), (j, way), large in product(enumerate(SIZES), enumerate(WAYS), (0, 1)):
        if way == "NUTS gradient" and "variational" in name:
            continue  # Pyro's model ignores the sampled values, so it does another job
        dtype = ("float32", "float64")[(large + i) % 2]
        kind = ("own", "composite")[(large + j + i // 2) % 2]
        case = name, way, kind, *SIZES[name][large]
        makers = {library: partial(pyro_style, library, *case) for library in peers.PYRO_STYLE}
        if way in ("train", "predict", "sample"):
            makers["GPyTorch"] = partial(in_gpytorch, *case)
        torch.set_default_dtype(getattr(torch, dtype))
        try:
            times = race(makers, 10 if way == "train" else 1)
        finally:
            torch.set_default_dtype(before)
        yield Row(f"{name}, {way}: N={case[3]:,}, {kind}, {dtype}", times, 2)


def in_jax(library: str, size: int) -> Job:
    """A jitted value and gradient: tinygp's on a series, or NumPyro's on three columns."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    X, y = (
        jnp.array(part)
        for part in (series.simulate(size) if library == "tinygp" else peers.simulate(size, 3))
    )

    def log_density(logs: Any) -> Any:
        variance, lengthscale, noise = jnp.exp(logs)
        if library == "tinygp":
            import tinygp

            kernel = tinygp.kernels.quasisep.Matern32(lengthscale, variance**0.5)
            return tinygp.GaussianProcess(
                kernel, X, diag=noise, assume_sorted=True
            ).log_probability(y)
        from numpyro.distributions import MultivariateNormal

        K = variance * jnp.exp(-(((X[:, None] - X) / lengthscale) ** 2).sum(-1) / 2)
        return (
            MultivariateNormal(0 * y, K + noise * jnp.eye(size)).log_prob(y) - (logs**2).sum() / 2
        )

    step, start = jax.jit(jax.value_and_grad(log_density)), jnp.zeros(3)
    return lambda: jax.block_until_ready(step(start))


def nuts_on_rbf(size: int) -> Job:
    model = pyrogp.models.GPRegression(*peers.simulate(size, 3), pyrogp.kernels.RBF(3))
    model.noise = model.kernel.variance = model.kernel.lengthscale = PyroSample(
        dist.LogNormal(0.0, 1.0)
    )
    start, potential, *_ = initialize_model(model.model)
    return partial(potential_grad, potential, start)


def round_trip(library: str, size: int) -> Job:
    gp, folder = peers.PYRO_STYLE[library], tempfile.TemporaryDirectory()
    model = gp.models.GPRegression(*peers.simulate(size, 3), kernel_of(gp, "composite"))
    save, load = (
        (gp.save, gp.load)
        if library == "pyrogp"
        else (torch.save, partial(torch.load, weights_only=False))
    )
    return lambda: save(model, f"{folder.name}/model") or load(f"{folder.name}/model")


def importing(module: str) -> Job:
    compileall.compile_dir(pyrogp.__path__[0], quiet=1)  # as pip did for Pyro
    return partial(subprocess.run, [sys.executable, "-c", f"import {module}"], check=True)


def other_ways() -> Iterator[Row]:
    for size in (700, 230_000):
        times = race({"pyrogp": partial(series.stepping, "pyrogp", size, 1, 10)}, 10)
        times |= race({"tinygp": partial(in_jax, "tinygp", size)})
        yield Row(f"state space, train: N={size:,}", times, 2)
    for size in (37, 1300):
        makers = {"pyrogp": partial(nuts_on_rbf, size), "NumPyro": partial(in_jax, "NumPyro", size)}
        yield Row(f"exact, NUTS gradient: N={size:,}", race(makers), 2)
    for size in (37, 9000):
        makers = {library: partial(round_trip, library, size) for library in peers.PYRO_STYLE}
        yield Row(f"save and load: N={size:,}", race(makers), 1)
    makers = {"pyrogp": partial(importing, "pyrogp"), "Pyro": partial(importing, "pyro.contrib.gp")}
    yield Row("import", race(makers), 1)
