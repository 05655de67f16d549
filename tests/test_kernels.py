import math

import mpmath
import numpy as np
import pyro.contrib.gp
import pytest
import torch
from oracles import STATIONARY, gradients, rbf, stationary
from torch.testing import assert_close

from pyrogp import kernels


def random_kernel(name, width, per_column=True):
    shape = (width,) if per_column else ()
    extra = {
        "Periodic": {"period": 1 + torch.rand(shape)},
        "RationalQuadratic": {"scale_mixture": 0.7},
    }
    lengthscale = (0.5 + torch.rand(shape)) * width**0.5
    return getattr(kernels, name)(width, 1.7, lengthscale, **extra.get(name, {}))


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize(("size", "width"), [(7, 1), (7, 3), (450, 2), (420, 14)])
@pytest.mark.parametrize("name", STATIONARY)
def test_value_and_gradients_are_the_formula(name, size, width, per_column):
    kernel = random_kernel(name, width, per_column)
    X, Z = torch.randn(size, width), torch.randn(size - 2, width)
    X[1], Z[0] = X[0], X[2]  # distance zero, off the diagonal
    inputs = [X.requires_grad_(), Z.requires_grad_(), *kernel.parameters()]
    for other in (None, Z):
        ours, expected = kernel(X, other), stationary(kernel, X, other)
        assert_close(ours, expected, rtol=1e-10, atol=1e-12)
        G = torch.randn_like(ours)
        assert_close(gradients((ours * G).sum(), inputs), gradients((expected * G).sum(), inputs))
    assert_close(kernel(X, diag=True), kernel(X).diagonal(), rtol=0, atol=0)


@pytest.mark.parametrize("name", STATIONARY)
def test_names_and_values_are_pyros(name):
    ours, X = random_kernel(name, 1), torch.randn(6)
    theirs = getattr(pyro.contrib.gp.kernels, name)(1)
    for key, value in ours.state_dict().items():
        theirs.get_parameter(key).data = value
    assert list(theirs.state_dict()) == list(ours.state_dict())
    assert_close(ours(X), theirs(X), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", STATIONARY)
def test_second_derivatives(name):
    X, Z = torch.randn(4, 2, requires_grad=True), torch.randn(3, 2, requires_grad=True)
    assert torch.autograd.gradgradcheck(random_kernel(name, 2), (X, Z))


@pytest.mark.parametrize("gap", [0.0, 1e-16, 1e-10])
@pytest.mark.parametrize(
    ("name", "curvature"),
    [("RBF", 1), ("Matern32", 3), ("Matern52", 5 / 3), ("Cosine", 1), ("Periodic", 4 * math.pi**2)],
)
def test_curvature_at_distance_zero(name, curvature, gap):
    kernel, x = getattr(kernels, name)(1, lengthscale=2.0), torch.tensor([gap])

    def value(x):
        return kernel(x, torch.zeros(1)).sum()

    for hessian in (
        torch.autograd.functional.hessian(value, x),
        torch.func.jacrev(torch.func.grad(value))(x),
    ):
        assert hessian.item() == pytest.approx(-curvature / 4)


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("name", STATIONARY)
def test_origin_and_unit_do_not_matter(name, width):
    X = torch.randint(-200, 200, (150, width)).double()

    def matrix(origin, unit):
        scale = {"period" if name == "Periodic" else "lengthscale": 600 * unit}
        return getattr(kernels, name)(width, **scale)((origin + X) * unit)

    for origin, unit in [(1.7e9, 1.0), (0.0, 1e-100), (0.0, 1e100)]:
        assert_close(matrix(origin, unit), matrix(0.0, 1.0), rtol=0, atol=1e-11)


def test_float32_far_from_the_origin(float32):
    for X in (torch.linspace(-500, 500, 500), torch.linspace(500, 501, 513)):
        assert_close(kernels.RBF(1)(X).double(), rbf(X), rtol=0, atol=1e-6)
    seconds = 1_700_000_001 + torch.arange(4)
    assert_close(kernels.RBF(1)(seconds), rbf(seconds))


@pytest.mark.parametrize("alpha", [1e-8, 1.0, 1e18])
def test_rational_quadratic_at_extreme_mixtures(alpha):
    with mpmath.workdps(60):
        expected = float((1 + mpmath.mpf(4) / (2 * alpha)) ** -mpmath.mpf(alpha))
    value = kernels.RationalQuadratic(1, scale_mixture=alpha)([0.0], [2.0])
    assert value.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("lengthscale", [1e-25, 1e25])
@pytest.mark.parametrize(
    "name", [name for name in STATIONARY if name not in ("Cosine", "Periodic")]
)
def test_extreme_lengthscales(name, lengthscale, width, float32):
    kernel = getattr(kernels, name)(width, lengthscale=torch.tensor(lengthscale))
    K = kernel(torch.randn(100, width))
    assert_close(K, torch.eye(100) if lengthscale < 1 else torch.ones(100, 100))
    assert all(g.isfinite() for g in gradients(K.sum(), kernel.parameters()))


def test_sums_and_products():
    a, b, X = kernels.RBF(1), kernels.Periodic(1, period=3.0, active_dims=[1]), torch.randn(400, 2)
    kernel = 2 * a + a * b + 0.5
    A, B = stationary(a, X[:, 0]), stationary(b, X[:, 1])
    assert_close(kernel(X), 2 * A + A * B + 0.5)
    assert_close(kernel(X, diag=True), torch.full((400,), 3.5))
    parameters = list(kernel.parameters())
    assert_close(
        gradients(kernel(X).sum(), parameters), gradients((2 * A + A * B).sum(), parameters)
    )
    assert isinstance(sum([a, b]), kernels.Sum)


def test_subclasses_written_for_pyro():
    class Cauchy(kernels.Isotropy):
        def forward(self, X, Z=None, diag=False):
            return self._diag(X) if diag else self.variance / (1 + self._scaled_dist(X, Z) ** 2)

    class Stretched(kernels.RBF):
        def _square_scaled_dist(self, X, Z=None):
            return 4 * super()._square_scaled_dist(X, Z)

    X, cauchy = torch.randn(5, requires_grad=True), Cauchy(1, lengthscale=2.0)
    expected = 1 / (1 + ((X[:, None] - X) / cauchy.lengthscale) ** 2) + rbf(X, lengthscale=0.5)
    ours, inputs = (cauchy + Stretched(1))(X), [X, cauchy.lengthscale_unconstrained]
    assert_close(ours, expected)
    assert_close(gradients(ours.sum(), inputs), gradients(expected.sum(), inputs))


@pytest.mark.parametrize("name", STATIONARY)
def test_batches_equal_separate_calls(name):
    X, variance, lengthscale = torch.randn(4, 9, 2), 1 + torch.rand(4), 1 + torch.rand(4, 2)
    family = getattr(kernels, name)
    kernel, singles = (
        family(2, variance, lengthscale),
        list(map(family, [2] * 4, variance, lengthscale)),
    )
    K, parts = kernel(X), torch.stack([single(x) for single, x in zip(singles, X, strict=True)])
    assert_close(K, parts)
    assert_close(kernel(X, diag=True), parts.diagonal(0, 1, 2))
    (K.sum() + parts.sum()).backward()
    for key, parameter in kernel.named_parameters():
        each = torch.stack([single.get_parameter(key).grad for single in singles])
        assert_close(parameter.grad, each.sum_to_size(parameter.shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.RBF(1, lengthscale=torch.ones(3))([0.0]), "lengthscale has shape"),
        (lambda: kernels.RBF(2, variance=torch.ones(2))(torch.eye(2)), "variance has shape"),
        (lambda: kernels.RBF(1, variance=torch.tensor(-1.0)), "variance is -1"),
        (lambda: kernels.RBF(1, lengthscale=0), "lengthscale is 0"),
        (lambda: kernels.RBF(1, lengthscale=math.nan), "lengthscale is nan"),
        (lambda: kernels.RBF(1)(torch.ones(4, 10)), "X has 10 columns"),
        (lambda: (kernels.RBF(1) + kernels.RBF(2))(torch.ones(4, 3)), "X has 3 columns"),
        (lambda: kernels.RBF(3)(torch.ones(4, 2)), "reads the columns"),
        (lambda: kernels.RBF(2)(torch.ones(4, 2), torch.ones(2)), "Z has shape"),
        (lambda: kernels.RBF(1)([0.0, math.nan]), "X holds nan"),
        (lambda: kernels.RBF(1)(np.array(["1.5"])), "not real numbers"),
        (lambda: kernels.RBF(2, active_dims=[0]), "active_dims names 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def warp(X):
    return X.sin() + X


OTHERS = {
    "Constant": lambda k: k.Constant(2, torch.tensor([1.5])),
    "WhiteNoise": lambda k: k.WhiteNoise(2, torch.tensor(0.3)),
    "Linear": lambda k: k.Linear(2, torch.tensor(0.7)),
    "Polynomial": lambda k: k.Polynomial(2, torch.tensor(0.7), torch.tensor(0.4), degree=3),
    "Brownian": lambda k: k.Brownian(1, torch.tensor(2.0), active_dims=[1]),
    "Coregionalize": lambda k: k.Coregionalize(2, components=torch.tensor([[1.0], [-0.5]])),
    "Exponent": lambda k: k.Exponent(k.Linear(2, torch.tensor(0.1))),
    "VerticalScaling": lambda k: k.VerticalScaling(k.RBF(2), lambda X: X.sum(1)),
    "Warping": lambda k: k.Warping(k.RBF(2), warp, [2, 0, 1, 3]),
}


@pytest.mark.parametrize("size", [5, 400])
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_kernels_agree_with_pyro(name, size):
    X, Z = torch.randn(size, 2, requires_grad=True), torch.randn(size - 1, 2, requires_grad=True)
    G, results = torch.randn(size, size), []
    for library in (kernels, pyro.contrib.gp.kernels):
        kernel = OTHERS[name](library)
        values = kernel(X), kernel(X, Z), kernel(X, diag=True)
        total = (values[0] * G).sum() + (values[1] * G[:, 1:]).sum() + values[2] @ G[0]
        results.append(
            (values, kernel.state_dict(), gradients(total, [X, Z, *kernel.parameters()]))
        )
    assert_close(*results)


def test_a_negative_warping_coefficient_is_refused():
    with pytest.raises(ValueError, match="gives no covariance"):
        kernels.Warping(kernels.RBF(1), owarping_coef=[0, -1])
