"""Textbook formulas in plain torch, which share no code with the package."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import TraceMeanField_ELBO
from scipy.optimize import minimize_scalar
from torch.distributions import MultivariateNormal

PROFILES = {
    "RBF": lambda r: torch.exp(-(r**2) / 2),
    "Exponential": lambda r: torch.exp(-r),
    "Matern32": lambda r: (1 + 3**0.5 * r) * torch.exp(-(3**0.5) * r),
    "Matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * torch.exp(-(5**0.5) * r),
    "Cosine": torch.cos,
}
STATIONARY = [*PROFILES, "RationalQuadratic", "Periodic"]


def stationary(kernel, X, Z=None):
    """The matrix of one of the package's stationary kernels, from its attributes."""
    X = X.reshape(len(X), -1)
    difference = X[:, None] - (X if Z is None else Z.reshape(len(Z), -1))
    name = type(kernel).__name__
    if name == "Periodic":
        sines = torch.sin(math.pi * difference / kernel.period) / kernel.lengthscale
        return kernel.variance * torch.exp(-2 * sines.square().sum(-1))
    r = torch.linalg.vector_norm(difference / kernel.lengthscale, dim=-1)
    if name == "RationalQuadratic":
        return kernel.variance * (1 + r**2 / (2 * kernel.scale_mixture)) ** -kernel.scale_mixture
    return kernel.variance * PROFILES[name](r)


def rbf(X, Z=None, lengthscale=1.0):
    X, Z = X.double(), (X if Z is None else Z).double()
    return torch.exp(-0.5 * ((X[:, None] - Z) / lengthscale) ** 2)


def log_normal(y, covariance):
    return MultivariateNormal(y.new_zeros(len(covariance)), covariance).log_prob(y).sum()


def smooth(X, y, noise):
    """The exact posterior mean at the training points, under a unit RBF."""
    return rbf(X) @ torch.linalg.solve(rbf(X) + noise * torch.eye(len(X)), y.double())


def sine(size):
    X = torch.linspace(0, 5, size)
    return X, X.sin()


def elbo(model):
    """A model's objective, as Pyro's own estimator computes it."""
    return -TraceMeanField_ELBO().differentiable_loss(model.model, model.guide)


def gradients(value, tensors):
    return torch.autograd.grad(value, list(tensors), allow_unused=True, materialize_grads=True)


def coin_walk(batch, rows, full_size):
    """The tutorial's model: coin flips that follow a random walk."""
    drift = pyro.sample("drift", dist.LogNormal(-1.0, 0.5))
    state, flips = 0.0, []
    with pyro.plate("series", full_size, subsample=rows):
        for t, seen in enumerate(batch):
            state = pyro.sample(f"state_{t}", dist.Normal(state, drift))
            flips.append(pyro.sample(f"obs_{t}", dist.Bernoulli(logits=state), obs=seen))
    return torch.stack(flips)


def coin_data(steps, series, drift=None):
    """Its arguments, for simulated data. The drift is drawn from its prior unless given."""
    model = pyro.condition(coin_walk, {} if drift is None else {"drift": torch.tensor(drift)})
    rows = torch.arange(series)
    return model([None] * steps, rows, series), rows, series


def coin_evidence(data):
    """The highest log p(y, drift) and its drift, by a forward pass over a grid."""
    grid = torch.linspace(-20, 20, 801, dtype=torch.float64)

    def log_joint(drift):
        step = dist.Normal(grid[:, None], drift).log_prob(grid).softmax(-1)
        total = dist.LogNormal(-1.0, 0.5).log_prob(torch.tensor(drift)).item()
        belief = (grid.abs() < 1e-9).double()
        for flips in data.double():
            belief = belief @ step * (grid * (2 * flips[:, None] - 1)).sigmoid()
            total += belief.sum(-1).log().sum().item()
            belief = belief / belief.sum(-1, keepdim=True)
        return total

    best = minimize_scalar(lambda drift: -log_joint(drift), bounds=(0.08, 2))
    return -best.fun, best.x
