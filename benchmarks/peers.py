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
def exactly(model: torch.nn.Module) -> Iterator[None]:
    """Keep GPyTorch exact: past 800 points it would switch to random approximations.

    Its sparse regression is exact already, and needs the fast settings to use its low rank.
    """
    settings, sparse = gpytorch.settings, isinstance(model.kernel, kernels.InducingPointKernel)
    size = settings.max_cholesky_size(800 if sparse else 10**9)
    with size, settings.fast_computations(sparse, sparse, sparse):
        yield


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, X: Tensor, y: Tensor, kernel: kernels.Kernel) -> None:
        super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = kernel

    def forward(self, X: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(X.new_zeros(len(X)), self.kernel(X))


def adam(module: torch.nn.Module, loss: Callable[[], Tensor], steps: int) -> float:
    """The loop that GPyTorch's users write, with the optimizer that `train` defaults to."""
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    with exactly(module):
        for _ in range(steps):
            optimizer.zero_grad()
            value = loss()
            value.backward()
            optimizer.step()
            last = value.item()
    return last


def gpytorch_regression(X: Tensor, y: Tensor, name: str, Xu: Tensor | None = None) -> ExactGP:
    """Exact regression, or with inducing inputs the same bound as VFE."""
    model = ExactGP(X, y, gpytorch_kernel(name, X.shape[1]))
    if Xu is not None:
        model.kernel = kernels.InducingPointKernel(model.kernel, Xu.clone(), model.likelihood)
    return model


class VariationalGP(gpytorch.models.ApproximateGP):
    def __init__(self, Xu: Tensor, name: str, *, whiten: bool, learn: bool) -> None:
        variational = gpytorch.variational
        strategy = variational.VariationalStrategy
        strategy = strategy if whiten else variational.UnwhitenedVariationalStrategy
        belief = variational.CholeskyVariationalDistribution(len(Xu))
        super().__init__(strategy(self, Xu.clone(), belief, learn_inducing_locations=learn))
        self.kernel = gpytorch_kernel(name, Xu.shape[1])
        self.likelihood = Logistic()

    forward = ExactGP.forward

    def loss(self, X: Tensor, y: Tensor) -> Tensor:
        """Minus the ELBO, summed over the data as pyrogp's is."""
        return -len(y) * gpytorch.mlls.VariationalELBO(self.likelihood, self, len(y))(self(X), y)


class Logistic(gpytorch.likelihoods._OneDimensionalLikelihood):
    """The likelihood that Pyro calls Binary. GPyTorch's own uses the probit."""

    def forward(self, f: Tensor) -> torch.distributions.Bernoulli:
        return torch.distributions.Bernoulli(logits=f, validate_args=False)
