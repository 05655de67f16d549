import math

import numpy as np
import pyro
import pytest
import torch
from scipy import integrate, special, stats
from torch.testing import assert_close

from pyrogp import likelihoods
from pyrogp.likelihoods import Binary, Gaussian, MultiClass, NegativeBinomial, Poisson, StudentT

# A likelihood, its distribution given f in scipy's terms, and some targets.
CASES = {
    "Gaussian": (lambda: Gaussian(0.3), lambda f: stats.norm(f, 0.3**0.5), [0.2, -3.0]),
    "StudentT": (lambda: StudentT(0.01, 3.0), lambda f: stats.t(3, f, 0.1), [0.2, -30.0]),
    "Binary": (Binary, lambda f: stats.bernoulli(special.expit(f)), [0.0, 1.0]),
    "probit": (
        lambda: Binary(torch.special.ndtr),
        lambda f: stats.bernoulli(special.ndtr(f)),
        [0.0, 1.0],
    ),
    "Poisson": (Poisson, lambda f: stats.poisson(np.exp(f)), [0.0, 40.0]),
    "softplus": (
        lambda: Poisson(torch.nn.functional.softplus),
        lambda f: stats.poisson(np.logaddexp(0, f)),
        [0.0, 5.0],
    ),
    "NegativeBinomial": (
        lambda: NegativeBinomial(2.5),
        lambda f: stats.nbinom(2.5, 1 / (1 + np.exp(f) / 2.5)),
        [0.0, 40.0],
    ),
}


def mean_of(function, loc, var, reach=12):
    z = np.linspace(-reach, reach, 100_001)
    return integrate.trapezoid(function(loc + var**0.5 * z) * stats.norm.pdf(z), z)


def log_density(distribution, y):
    return (distribution.logpdf if hasattr(distribution.dist, "pdf") else distribution.logpmf)(y)


@pytest.mark.parametrize(("loc", "var"), [(0.4, 0.0), (-0.5, 0.3), (1.0, 0.6)])
@pytest.mark.parametrize("name", CASES)
def test_every_average_matches_a_fine_grid(name, loc, var):
    make, given_f, targets = CASES[name]
    likelihood, m, v = make(), torch.tensor([loc]), torch.tensor([var])
    for y in targets:
        ours = [
            getattr(likelihood, method)(m, v, torch.tensor([y])).item()
            for method in ("expected_log_prob", "predictive_log_prob", "predictive_cdf")
        ]
        expected = [
            mean_of(lambda f, y=y: log_density(given_f(f), y), loc, var, reach=7),
            math.log(mean_of(lambda f, y=y: np.exp(log_density(given_f(f), y)), loc, var)),
            mean_of(lambda f, y=y: given_f(f).cdf(y), loc, var),
        ]
        assert ours == pytest.approx(expected, rel=1e-6, abs=1e-7)
    mean = mean_of(lambda f: given_f(f).mean(), loc, var)
    variance = mean_of(lambda f: given_f(f).var() + (given_f(f).mean() - mean) ** 2, loc, var)
    assert [part.item() for part in likelihood.predictive_moments(m, v)] == pytest.approx(
        [mean, variance]
    )


def test_wide_beliefs_and_huge_counts():
    m, v = torch.tensor([3.0]), torch.tensor([400.0])
    assert Binary().expected_log_prob(m, v, torch.ones(1)).item() == pytest.approx(
        mean_of(special.log_expit, 3, 400)
    )
    expected = mean_of(lambda f: stats.t(4, f, 0.1).logpdf(1), 3, 400)
    assert StudentT(0.01).expected_log_prob(m, v, torch.ones(1)).item() == pytest.approx(
        expected, rel=1e-5
    )
    expected = math.log(mean_of(lambda f: stats.poisson(np.exp(f)).pmf(10**6), 3, 4))
    assert Poisson().predictive_log_prob(m, v / 100, torch.tensor([1e6])).item() == pytest.approx(
        expected
    )


def test_limits():
    m, v, y = torch.tensor([0.3, 1.0]), torch.tensor([0.2, 0.5]), torch.tensor([0.0, 3.0])
    for near, limit in [(StudentT(0.5, 1e15), Gaussian(0.5)), (NegativeBinomial(1e15), Poisson())]:
        for method in ("expected_log_prob", "predictive_log_prob"):
            assert_close(
                *(getattr(each, method)(m, v, y) for each in (near, limit)), atol=1e-5, rtol=0
            )


def test_multiclass_matches_a_product_grid():
    loc, var = torch.randn(3, 6), 2 * torch.rand(3, 6)
    y, (nodes, weights) = torch.arange(6) % 3, map(torch.tensor, special.roots_hermitenorm(20))
    weights = torch.cartesian_prod(*[weights / weights.sum()] * 3).prod(1)
    logs = (loc + var.sqrt() * torch.cartesian_prod(*[nodes] * 3)[..., None]).log_softmax(1)
    expected = torch.tensordot(weights, logs, 1)[y, torch.arange(6)]
    assert_close(MultiClass(3).expected_log_prob(loc, var, y), expected, atol=0.02, rtol=0)
    assert_close(
        MultiClass(3).predictive_probs(loc, var),
        torch.tensordot(weights, logs.exp(), 1),
        atol=2e-3,
        rtol=0,
    )


def test_heteroscedastic_matches_a_fine_grid():
    loc, var, y = torch.tensor([[0.5], [-1.0]]), torch.tensor([[0.2], [1.5]]), torch.tensor([2.0])
    likelihood = likelihoods.Heteroscedastic(0.7)
    density = mean_of(lambda g: stats.norm(0.5, np.sqrt(0.2 + 0.7 * np.exp(g))).pdf(2), -1, 1.5)
    expected = mean_of(
        lambda g: stats.norm(0.5, np.sqrt(0.7 * np.exp(g))).logpdf(2) - 0.1 / 0.7 / np.exp(g),
        -1,
        1.5,
    )
    assert likelihood.predictive_log_prob(loc, var, y).item() == pytest.approx(math.log(density))
    assert likelihood.expected_log_prob(loc, var, y).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", CASES)
def test_the_site_draws_and_scores(name):
    make, _, targets = CASES[name]
    loc, var = torch.zeros(3, requires_grad=True), torch.zeros(3, requires_grad=True)
    likelihood, y = make(), torch.tensor([[*targets, math.nan]] * 2)
    assert likelihood(loc, var).shape == (3,)
    total = pyro.poutine.trace(likelihood).get_trace(loc, var, y).log_prob_sum()
    assert_close(
        total, 2 * likelihood.distribution(loc[:2]).log_prob(y[0, :2]).sum(), atol=1e-5, rtol=1e-6
    )
    assert all(g.isfinite().all() and g[2] == 0 for g in torch.autograd.grad(total, (loc, var)))
