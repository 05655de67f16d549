import copy
import math
import pickle

import numpy as np
import pyro
import pyro.contrib.gp
import pyro.distributions as dist
import pytest
import torch
from oracles import STATIONARY, elbo, gradients, log_normal, rbf, sine, smooth, stationary
from pyro.infer import MCMC, NUTS, Predictive
from pyro.nn import PyroSample
from torch.testing import assert_close

import pyrogp as gp
from pyrogp import kernels
from pyrogp.models import GPRegression


@pytest.mark.parametrize(
    ("name", "size"),
    [*((name, size) for name in STATIONARY for size in (1, 37, 520)), ("RBF", 1700)],
)
def test_likelihood_and_gradients_are_the_textbooks(name, size):
    width = 1 if name == "Cosine" else 2
    X, y = torch.randn(size, width, requires_grad=True), torch.randn(2, size, requires_grad=True)
    kernel = getattr(kernels, name)(width, 1.3, 0.5 + torch.rand(width))
    model = GPRegression(X, y, kernel, 0.3, torch.nn.Linear(width, 1))
    residual = y - model.mean_function(X)[:, 0]
    expected = log_normal(residual, stationary(kernel, X) + model.noise * torch.eye(size))
    ours, inputs = elbo(model), [X, y, *model.parameters()]
    assert_close(ours, expected)
    assert_close(gradients(ours, inputs), gradients(expected, inputs))


def test_second_derivatives_and_a_retained_graph():
    def value(X, y):
        model = GPRegression(X, y, kernels.Matern52(1) * kernels.Periodic(1), 0.2)
        return gp.elbo.negative_elbo(model.model, model.guide)

    inputs = [torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True)]
    assert torch.autograd.gradcheck(value, inputs)  # runs backward many times on one graph
    assert torch.autograd.gradgradcheck(value, inputs)


def test_jitter_is_in_the_gradient():
    X, y = torch.zeros(2), torch.ones(2)
    model = GPRegression(X, y, kernels.RBF(1), noise=0.0, jitter=1e-3)
    expected = log_normal(y, model.kernel.variance * (1 + 1e-3 * torch.eye(2)))
    variance = [model.kernel.variance_unconstrained]
    assert_close(gradients(elbo(model), variance), gradients(expected, variance))


@pytest.mark.parametrize(
    "options", [{}, {"full_cov": True}, {"full_cov": True, "noiseless": False}]
)
def test_training_and_prediction_follow_pyro(options):
    X, y, Xnew = torch.randn(20, 2), torch.randn(3, 20), torch.randn(5, 2)
    results = []
    for library in (gp, pyro.contrib.gp):
        kernel = library.kernels.Sum(library.kernels.RBF(2), library.kernels.Periodic(2))
        model = library.models.GPRegression(X, y, kernel, mean_function=lambda X: X[:, 0], jitter=0)
        losses = library.util.train(model, num_steps=30)
        results.append((losses, model.state_dict(), model(Xnew, **options)))
    assert_close(*results)


def test_without_targets_the_model_gives_its_prior():
    model = GPRegression(torch.arange(3.0), None, kernels.RBF(1, 2.0), 0.5, lambda X: X)
    assert_close(model.model(), (torch.arange(3.0), torch.full((3,), 2.5)))


def test_the_site_can_be_sampled():
    X, y = sine(3)
    model = GPRegression(X, y, kernels.RBF(1, lengthscale=3.0), 0.5, lambda X: X)
    draws = pyro.poutine.trace(model.model).get_trace().nodes["y"]["fn"].sample((50_000,))
    assert_close(draws.mean(0), X, atol=0.03, rtol=0)
    assert_close(draws.T.cov(), rbf(X, lengthscale=3) + 0.5 * torch.eye(3), atol=0.04, rtol=0)


def test_float32_calendar_years(float32):
    X = 2000 + torch.arange(120.0) / 12
    loc, _ = GPRegression(X, (X - 2000).sin(), kernels.RBF(1), 0.1)(X)
    assert_close(loc.double(), smooth(X, (X - 2000).sin(), 0.1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_unit_of_y_does_not_matter(unit):
    X, y = sine(20)
    loc, _ = GPRegression(X, unit * y, kernels.RBF(1, unit**2), 0.01 * unit**2)(X)
    assert_close(loc / unit, smooth(X, y, 0.01))


@pytest.mark.parametrize("size", [10, 30, 80])
def test_float32_with_next_to_no_noise(size, float32):
    X, y = sine(size)
    for model in (
        GPRegression(X.repeat(2), y.repeat(2), kernels.RBF(1), 1e-8),
        GPRegression(X, y, kernels.RBF(1)),
    ):
        assert (
            len(gp.train(model, torch.optim.Adam(model.parameters(), lr=0.1), num_steps=300)) == 300
        )
        loc, cov = model(X, full_cov=True)
        assert_close(loc, y, atol=0.01, rtol=0)
        assert cov.diagonal().min() >= 0


@pytest.mark.parametrize("missing", [[[2], [2]], [[0, 5], [1, 5]], [[], list(range(8))]])
def test_missing_targets_are_left_out(missing):
    X, y, Xnew, kernel = 3 * torch.rand(8), torch.randn(2, 8), torch.rand(4), kernels.RBF(1)
    for row, gaps in zip(y, missing, strict=True):
        row[gaps] = math.nan
    model = GPRegression(X, y, kernel, 0.2)
    singles = [GPRegression(X[~row.isnan()], row[~row.isnan()], kernel, 0.2) for row in y]
    ours, expected = elbo(model), sum(map(elbo, singles))
    assert_close(ours, expected)
    assert_close(gradients(ours, kernel.parameters()), gradients(expected, kernel.parameters()))
    each = zip(*(single(Xnew, full_cov=True) for single in singles), strict=True)
    assert_close(model(Xnew, full_cov=True), tuple(map(torch.stack, each)))


def test_a_batch_equals_separate_models():
    X, y, Xnew = torch.randn(4, 9, 2), torch.randn(4, 9), torch.randn(5, 2)
    lengthscale, noise = 0.5 + torch.rand(4), 0.1 + torch.rand(4)
    y[1, 3] = math.nan
    model = GPRegression(X, y, kernels.RBF(2, torch.ones(4), lengthscale), noise)
    singles = [
        GPRegression(X[i], y[i], kernels.RBF(2, 1.0, lengthscale[i]), noise[i]) for i in range(4)
    ]
    losses = torch.tensor([gp.train(each, num_steps=20) for each in (model, *singles)])
    assert_close(losses[0], losses[1:].sum(0))
    each = zip(*(single(Xnew, noiseless=False) for single in singles), strict=True)
    assert_close(model(Xnew, noiseless=False), tuple(map(torch.stack, each)))


def test_known_noise_for_each_point():
    (X, y), noise = sine(8), 0.1 + torch.rand(8)
    model = GPRegression(X, y, kernels.RBF(1), noise)
    assert_close(elbo(model), log_normal(y, rbf(X) + noise.diag()))
    gp.train(model, num_steps=5)
    assert_close(model.noise, noise)
    assert_close(model(X[:2], noise=[1.0, 2.0])[1], model(X[:2])[1] + torch.tensor([1.0, 2.0]))
    with pytest.raises(ValueError, match="pass noise="):
        model(X, noiseless=False)


def test_a_kernels_own_matrix_is_not_modified():
    stored = torch.eye(3)

    class Stored(kernels.Kernel):
        def forward(self, X, Z=None, diag=False):
            return stored.diagonal() if diag else stored

    model = GPRegression(*sine(3), Stored(1))
    with torch.no_grad():
        assert_close(elbo(model), log_normal(model.y, 2 * torch.eye(3)))
        model(model.X)
    assert torch.equal(stored, torch.eye(3))


CHANGES = {
    "parameter": lambda model: model.kernel.lengthscale_unconstrained.data.add_(1),
    "noise": lambda model: setattr(model, "noise", 0.01),
    "inputs": lambda model: model.X.data.mul_(2),
    "targets": lambda model: model.y.numpy().fill(1),
    "kernel": lambda model: setattr(model, "kernel", kernels.Matern32(1)),
    "mean": lambda model: setattr(model, "mean_function", torch.cos),
    "data": lambda model: model.set_data(*sine(5)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_the_factor_is_reused_but_never_stale(change):
    model, Xnew = GPRegression(*sine(9), kernels.RBF(1)), torch.rand(3)
    before = model(Xnew)
    assert model._belief() is model._belief()
    CHANGES[change](model)
    assert_close(model(Xnew), copy.deepcopy(model)(Xnew), rtol=0, atol=0)
    assert not torch.allclose(model(Xnew)[0], before[0])


def test_gradients_survive_an_earlier_prediction():
    model, Xnew = GPRegression(*sine(9), kernels.RBF(1)), torch.rand(3, requires_grad=True)
    inputs = [Xnew, *model.parameters()]
    expected = gradients(sum(model(Xnew)).sum(), inputs)
    with torch.inference_mode():
        model(Xnew)
    assert_close(gradients(sum(model(Xnew)).sum(), inputs), expected)
    assert_close(gradients(sum(model.fix()(Xnew)).sum(), [Xnew]), expected[:1])


def test_dtypes_copies_and_pickles():
    X, y = sine(6)
    model = GPRegression(X.numpy()[::-1], y.tolist()[::-1], kernels.RBF(1), 0.1)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        loc, _ = twin.float()(X)
        assert loc.dtype == torch.float32
        assert_close(loc.double(), smooth(X, y, 0.1), atol=1e-5, rtol=0)
    assert model.X.dtype == torch.float64


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nuts_finds_the_posterior_of_a_hyperparameter(jit):
    X, y = sine(12)
    model = GPRegression(X, y, kernels.RBF(1), 0.1).fix()
    model.kernel.lengthscale = PyroSample(dist.Uniform(0.3, 4.0))
    nuts = NUTS(model.model, jit_compile=jit, ignore_jit_warnings=True)
    mcmc = MCMC(nuts, 300, 100, disable_progbar=True)
    mcmc.run()
    grid = torch.linspace(0.3, 4, 200)
    weights = torch.stack([log_normal(y, rbf(X, X, scale) + 0.1 * torch.eye(12)) for scale in grid])
    draws = mcmc.get_samples()["kernel.lengthscale"]
    assert draws.mean().item() == pytest.approx((weights.softmax(0) @ grid).item(), abs=0.12)
    assert Predictive(model.model, mcmc.get_samples(3))()["y"].shape == (3, 12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": torch.zeros(3, 1)}, r"y has shape \(3, 1\) but X has 3 rows"),
        ({"y": [0, math.inf, 0]}, "y holds inf"),
        ({"X": [0, math.nan, 1]}, "X holds nan"),
        ({"X": torch.zeros(3, 10)}, "X has 10 columns"),
        ({"X": torch.zeros(3, 2), "kernel": kernels.Cosine(2)}, "Cosine reads 2"),
        ({"kernel": kernels.RBF(1) * -1}, "not a covariance"),
        ({"kernel": kernels.RBF}, "kernel is <class"),
        ({"noise": -1}, "noise is -1"),
        ({"noise": torch.ones(3, 1)}, "noise has shape"),
        ({"X": np.zeros(10**6), "y": np.zeros(10**6)}, "use SparseGPRegression"),
    ],
)
def test_bad_input_is_refused_by_the_constructor(change, message):
    with pytest.raises(ValueError, match=message):
        GPRegression(**{"X": [0, 1, 2], "y": [0, 1, 0], "kernel": kernels.RBF(1), **change})


def test_a_mean_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="mean function returned shape"):
        elbo(GPRegression(*sine(3), kernels.RBF(1), mean_function=lambda X: torch.zeros(3, 3)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_the_cpu():
    model = GPRegression(torch.randn(600, 5), torch.randn(600), kernels.Matern52(5))
    twin = copy.deepcopy(model).cuda()
    assert_close(gp.train(twin, num_steps=3), gp.train(model, num_steps=3))
    assert_close(twin(twin.X), model(model.X), check_device=False)
