"""The same kernels and data in each library."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import gpytorch
import pyro.contrib.gp
import torch
from gpytorch import kernels
from torch import Tensor

import pyrogp

PYRO_STYLE = {"pyrogp": pyrogp, "Pyro": pyro.contrib.gp}
LIBRARIES = [*PYRO_STYLE, "GPyTorch"]

GPYTORCH_KERNELS = {
    "RBF": kernels.RBFKernel,
    "Exponential": partial(kernels.MaternKernel, nu=0.5),
    "Matern32": partial(kernels.MaternKernel, nu=1.5),
    "Matern52": partial(kernels.MaternKernel, nu=2.5),
    "RationalQuadratic": kernels.RQKernel,
    "Periodic": kernels.PeriodicKernel,
    "Cosine": kernels.CosineKernel,
}


def simulate(size: int, width: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(size + width)
    X = 5 * torch.rand(size, width, generator=generator) / width**0.5
    return X, X.sum(1).sin() + 0.3 * torch.randn(size, generator=generator)


def pyro_kernel(gp: ModuleType, name: str, width: int) -> torch.nn.Module:
    """A kernel with a lengthscale for each column."""
    pyro.clear_param_store()
    return getattr(gp.kernels, name)(width, lengthscale=torch.ones(width))


def gpytorch_kernel(name: str, width: int) -> kernels.Kernel:
    return kernels.ScaleKernel(GPYTORCH_KERNELS[name](ard_num_dims=width))


@contextmanager
def cholesky_only() -> Iterator[None]:
    """Keep GPyTorch exact: past 800 points it would switch to random approximations."""
    settings = gpytorch.settings
    with settings.max_cholesky_size(10**9), settings.fast_computations(False, False, False):
        yield


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, X: Tensor, y: Tensor, kernel: kernels.Kernel) -> None:
        super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = kernel

    def forward(self, X: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(X.new_zeros(len(X)), self.kernel(X))


def adam(module: torch.nn.Module, loss: Callable[[], Tensor], steps: int) -> None:
    """The loop that GPyTorch's users write, with the optimizer that `train` defaults to."""
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    with cholesky_only():
        for _ in range(steps):
            optimizer.zero_grad()
            value = loss()
            value.backward()
            optimizer.step()
            value.item()
