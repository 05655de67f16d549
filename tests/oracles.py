"""Textbook formulas in plain torch, which share no code with the package."""

import math

import torch
from pyro.infer import TraceMeanField_ELBO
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
