import math

import pyro.contrib.gp
import pyro.distributions as dist
import pytest
import torch
from oracles import gradients, rbf, stationary
from pyro.nn import PyroSample
from torch.testing import assert_close

import pyrogp as gp


def problem(size, count, latent=()):
    X, Xnew = 0.7 * torch.randperm(size) + 0.1 * torch.rand(size), 0.7 * size * torch.rand(count)
    return Xnew, X, torch.randn(*latent, size), torch.randn(*latent, size, size).tril() / size


def textbook(Xnew, X, kernel, m, S, whiten):
    K, cross = stationary(kernel, X), stationary(kernel, X, Xnew)
    if whiten:
        L = torch.linalg.cholesky(K)
        m, S = m @ L.T, L @ S
    weights = torch.linalg.solve(K, cross)
    return m @ weights, stationary(kernel, Xnew) - weights.T @ (K - S @ S.mT) @ weights


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("uncertain", [False, True])
@pytest.mark.parametrize(
    ("size", "count", "latent"),
    [(1, 1, ()), (6, 40, (2, 3)), (6, 4, (1,)), (150, 1400, ()), (300, 700, (2,))],
)
def test_values_and_gradients_are_the_textbooks(size, count, latent, uncertain, whiten):
    inputs, kernel = problem(size, count, latent), gp.kernels.Matern32(1, 1.3, 0.8)
    Xnew, X, m, S = (tensor.requires_grad_() for tensor in inputs)
    inputs = [*inputs, *kernel.parameters()]
    mean, cov = textbook(Xnew, X, kernel, m, S.tril() * uncertain, whiten)
    var = cov.diagonal(0, -2, -1)

    def call(**options):
        scale = S.tril() if uncertain else None
        return gp.conditional(Xnew, X, kernel, m, scale, whiten=whiten, jitter=0, **options)

    assert_close(call(full_cov=True), (mean, cov))
    with torch.no_grad():
        assert_close(call(), (mean, var))
    assert_close(gradients(sum(call()).sum(), inputs), gradients((mean + var).sum(), inputs))


def test_differentiable_twice_in_everything():
    Xnew, X, m, S = problem(4, 3, (2,))
    kernel = gp.kernels.Matern52(1)
    inputs = [
        t.requires_grad_() for t in (Xnew, X, m, S, torch.linalg.cholesky(kernel(X)).detach())
    ]

    def call(Xnew, X, m, S, L):
        return *gp.conditional(Xnew, X, kernel, m, S, L), *gp.conditional(
            Xnew, X, kernel, m, S, None, True, jitter=0.01
        )

    assert torch.autograd.gradcheck(call, inputs)
    assert torch.autograd.gradgradcheck(call, inputs)


def test_function_transforms():
    (Xnew, X, m, _), kernel = problem(5, 3), gp.kernels.RBF(1)

    def mean(Xnew):
        return gp.conditional(Xnew, X, kernel, m)[0]

    assert_close(torch.func.vmap(mean)(Xnew[:, None])[:, 0], mean(Xnew))
    assert_close(torch.func.jacrev(mean)(Xnew), torch.autograd.functional.jacobian(mean, Xnew))


@pytest.mark.parametrize("full_cov", [False, True])
def test_any_kernel_agrees_with_pyro(full_cov):
    Xnew, X, m, _ = problem(200, 300, (2,))
    S = torch.randn(2, 200, 200) / 200  # a square root that is not triangular
    theirs = pyro.contrib.gp.kernels.RBF(1)
    expected = pyro.contrib.gp.util.conditional(Xnew, X, theirs, m, S, full_cov=full_cov)
    for kernel in (gp.kernels.RBF(1), theirs, lambda X, Z: rbf(X, Z)):
        assert_close(
            gp.conditional(Xnew, X, kernel, m, S, full_cov=full_cov), expected, rtol=1e-6, atol=1e-6
        )


def test_a_kernel_with_a_prior_is_drawn_once():
    kernel, X = gp.kernels.RBF(1), torch.arange(4.0)
    kernel.variance = PyroSample(dist.LogNormal(0.0, 2.0))
    assert_close(gp.conditional(X, X, kernel, X, jitter=0)[0], X)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_every_float_dtype(dtype):
    Xnew, X, m, S = (tensor.to(dtype) for tensor in problem(5, 7))
    ours = gp.conditional(Xnew, X, gp.kernels.Matern32(1), m, S)
    exact = gp.conditional(Xnew.double(), X, gp.kernels.Matern32(1), m, S)
    assert_close(ours, [part.to(dtype) for part in exact], rtol=0.01, atol=1e-4)


@pytest.mark.parametrize("full_cov", [False, True])
def test_variances_are_never_negative(full_cov, float32):
    X = torch.linspace(0, 5, 40)
    cov = gp.conditional(X, X, gp.kernels.RBF(1, 100.0), X, full_cov=full_cov, jitter=0)[1]
    assert (cov.diagonal() if full_cov else cov).min() >= 0


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_jitter_follows_the_unit(unit):
    X = torch.linspace(0, 1, 30)
    loc, var = gp.conditional(X + 2, X, gp.kernels.RBF(1, unit**2), unit * X)
    assert_close((loc / unit, var / unit**2), gp.conditional(X + 2, X, gp.kernels.RBF(1), X))


def test_the_kernel_sees_bounded_blocks_and_nothing_is_modified():
    sizes, inputs = [], problem(50, 50_000)
    before = [tensor.clone() for tensor in inputs]

    def kernel(X, Z=None, diag=False):
        sizes.append(0 if Z is None else len(Z))
        return torch.ones(len(X)) if diag else rbf(X, Z)

    gp.conditional(inputs[0], inputs[1], kernel, *inputs[2:])
    assert max(sizes) < 5000 and sum(sizes) == 50_000
    assert all(map(torch.equal, inputs, before))


def test_no_points():
    kernel, none, some = gp.kernels.RBF(1, 2.0), torch.zeros(0), torch.arange(3.0)
    assert gp.conditional(none, some, kernel, torch.zeros(2, 3))[1].shape == (2, 0)
    assert_close(gp.conditional(some, none, kernel, none), (torch.zeros(3), torch.full((3,), 2.0)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"f_loc": torch.zeros(3, 1)}, "f_loc has shape"),
        ({"f_loc": [0, math.nan, 0]}, "f_loc holds nan"),
        ({"f_scale_tril": torch.ones(2, 3, 3)}, "f_scale_tril has shape"),
        ({"Lff": torch.eye(2)}, "Lff has shape"),
        ({"Lff": torch.zeros(3, 3)}, "Lff has a zero"),
        ({"Xnew": torch.zeros(4, 2)}, "Xnew has shape"),
        ({"Xnew": [math.inf]}, "Xnew holds inf"),
        ({"jitter": -1.0}, "jitter is -1"),
        ({"kernel": lambda X, Z: 1 - rbf(X, Z)}, "not a valid covariance"),
        ({"kernel": lambda X, Z: X}, "must return a matrix"),
        ({"Xnew": torch.zeros(10**6), "full_cov": True}, "use full_cov=False"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"Xnew": [0.5], "X": [0, 1, 2], "kernel": gp.kernels.RBF(1), "f_loc": [0, 1, 0]}
    with pytest.raises(ValueError, match=message):
        gp.conditional(**{**arguments, **change})
