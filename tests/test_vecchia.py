"""VecchiaGP against the exact model, and against its definition written as a loop."""

import math
from concurrent.futures import ThreadPoolExecutor

import pyro.distributions as dist
import pytest
import torch
from oracles import elbo, gradients, log_normal
from pyro.nn import PyroSample
from torch.testing import assert_close

import pyrogp as gp
from pyrogp import kernels as k
from pyrogp.models import GPRegression, VecchiaGP


class Mine(k.Isotropy):
    def forward(self, X, Z=None, diag=False):
        return self._diag(X) if diag else self.variance / (1 + self._square_scaled_dist(X, Z))


KERNELS = {
    "Matern32": lambda: k.Matern32(2, lengthscale=torch.tensor([0.5, 2.0])),
    "composite": lambda: (
        k.RationalQuadratic(2) * k.Periodic(1) + k.Linear(2) + k.WhiteNoise(2, 0.1) + 0.5
    ),
    "warped": lambda: k.VerticalScaling(
        k.Warping(k.RBF(3), torch.nn.Linear(2, 3)), lambda X: 1 + X[:, 0]
    ),
    "own": lambda: Mine(2) + k.Brownian(1),
}


def data(size):
    X = 3 * torch.rand(size, 2)
    return X, (2 * X[:, 0]).sin() + 0.2 * torch.randn(size)


@pytest.mark.parametrize("name", KERNELS)
def test_with_all_neighbours_it_is_exact(name):
    (X, y), kernel, Xnew = data(25), KERNELS[name](), torch.rand(4, 2)
    y = torch.stack([y, -y])
    y[0, 3] = y[1, 7:9] = math.nan
    near, exact = (
        VecchiaGP(X, y, kernel, 0.2, lambda X: X[:, 1], 24),
        GPRegression(X, y, kernel, 0.2, lambda X: X[:, 1]),
    )
    for call in (
        elbo,
        lambda model: sum(model(Xnew)).sum(),
        lambda model: model(Xnew, full_cov=True)[1].sum(),
    ):
        assert_close(
            *(
                (value := call(model), gradients(value, kernel.parameters()))
                for model in (near, exact)
            )
        )
    near, exact = near.posterior(), exact.posterior()
    assert_close(near.leave_one_out().interval(), exact.leave_one_out().interval())
    for own, other in zip(near.parts().values(), exact.parts().values(), strict=True):
        assert_close(own(Xnew).interval(), other(Xnew).interval(), atol=1e-6, rtol=0)
    assert_close(*(each.update(Xnew, torch.ones(2, 4))(X).interval() for each in (near, exact)))


@pytest.mark.parametrize("name", KERNELS)
def test_the_factors_and_their_gradients(name):
    (X, y), kernel = (part.requires_grad_() for part in data(40)), KERNELS[name]()
    model = VecchiaGP(X, y, kernel, 0.2, num_neighbors=4)
    fast, C, own = elbo(model), kernel(X) + model.noise * torch.eye(40), model._neighbors[0]

    def density(rows):
        return log_normal(y[rows], C[rows][:, rows])

    slow = density(own.order[:5]) + sum(density(rows) - density(rows[:-1]) for rows in own.sets)
    found = []
    for value in (fast, slow):
        first = torch.autograd.grad(value, [X, y, *model.parameters()], retain_graph=True)
        (again,) = torch.autograd.grad(value, model.noise_unconstrained, create_graph=True)
        found.append((value, first, gradients(again, model.parameters())))
    assert_close(*found)


def test_a_markov_kernel_is_predicted_exactly_and_samples_are_joint():
    X, kernel, Xnew = (
        torch.arange(100.0),
        k.Exponential(1, lengthscale=5.0),
        torch.tensor([3.3, 3.6, 50.5]),
    )
    near, exact = (
        VecchiaGP(X, X.sin(), kernel, 1e-12, num_neighbors=1),
        GPRegression(X, X.sin(), kernel, 1e-12),
    )
    loc, cov = exact(Xnew, full_cov=True)
    assert_close(near(Xnew, full_cov=True), (loc, cov))
    draws = near.posterior()(Xnew).sample((5000,))
    assert_close((draws.mean(0), draws.T.cov()), (loc, cov), atol=0.015, rtol=0)


def test_neighbours_follow_the_lengthscales_and_the_data():
    X, y = data(1500)
    X = torch.cat([X, 1000 * torch.rand(1500, 2)], 1)  # only the first column matters
    near, exact = (
        kind(X, y, k.Matern52(4, lengthscale=torch.ones(4))) for kind in (VecchiaGP, GPRegression)
    )
    assert gp.fit(near).converged and gp.fit(exact).converged
    assert abs(near.noise / exact.noise - 1) < 0.03
    assert (near(X)[0] - exact(X)[0]).std() < 0.05
    near.set_data(X[:300], y[:300])
    near.kernel.lengthscale = torch.tensor([1.0, 1e-2, 1e5, 1e5])
    assert_close(elbo(near), elbo(VecchiaGP(X[:300], y[:300], near.kernel, near.noise.detach())))


def test_minibatches_are_unbiased_and_priors_work():
    model = VecchiaGP(*data(60), k.RBF(2), num_neighbors=5)
    model.kernel.variance = PyroSample(dist.LogNormal(0.0, 0.1))
    losses = torch.tensor(
        gp.train(model, torch.optim.SGD(model.parameters(), 0.0), batch_size=20, num_steps=200)
    )
    assert losses.std() > 0 and abs(losses.mean() + elbo(model)) < 4 * losses.std() / 200**0.5


@pytest.mark.parametrize("size", [1, 2, 3])
def test_tiny_and_repeated_data(size):
    X, y = torch.zeros(size), torch.ones(size)
    assert_close(*(kind(X, y, k.RBF(1))([0.5]) for kind in (VecchiaGP, GPRegression)))
    assert gp.train(
        VecchiaGP(X.repeat(20), y.repeat(20), k.RBF(1), num_neighbors=size), num_steps=2
    )
    with pytest.raises(ValueError, match="num_neighbors"):
        VecchiaGP(X, y, k.RBF(1), num_neighbors=0)


def test_threads_change_neither_the_result_nor_torchs_setting():
    X = torch.rand(2000, 3)
    model = gp.models.VecchiaGP(X, X.sum(1).sin(), gp.kernels.Matern32(3), 0.1)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            loss = model._loss()
            results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
            with ThreadPoolExecutor(1) as pool:
                assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result()
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert_close(*results, rtol=1e-12, atol=0)
