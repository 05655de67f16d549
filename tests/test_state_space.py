"""The Kalman solver against the dense one, over kernels and time grids."""

import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import gradients, log_normal
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.nn import PyroSample
from torch.testing import assert_close

import pyrogp as gp
from pyrogp import kernels as k
from pyrogp import likelihoods
from pyrogp.models import GPRegression, StateSpaceGP, VariationalGP

KERNELS = {
    "Exponential": lambda: k.Exponential(1),
    "Matern32": lambda: k.Matern32(1),
    "Matern52": lambda: k.Matern52(1),
    "Brownian": lambda: k.Brownian(1),
    "Constant": lambda: k.Constant(1),
    "Linear": lambda: k.Linear(1),
    "Cosine": lambda: k.Cosine(1),
    "WhiteNoise": lambda: k.WhiteNoise(1),
    "sum": lambda: k.Matern32(1) + k.Matern52(1) + k.WhiteNoise(1) + 0.3,
    "product": lambda: k.Matern32(1) * k.Matern52(1) * 2.0,
    "damped wave": lambda: k.Matern32(1) * k.Cosine(1),
    "mixture": lambda: (
        (k.Exponential(1) + k.Linear(1) + k.WhiteNoise(1)) * (k.Brownian(1) + k.Cosine(1))
    ),
}
GRIDS = {
    "regular": lambda n: torch.linspace(0, 6, n),
    "unsorted": lambda n: 8 * torch.rand(n) - 3,
    "repeated": lambda n: torch.randint(6, (n,)).double(),
    "extreme gaps": lambda n: (10 ** (15 * torch.rand(n) - 9)).cumsum(0),
    "huge": lambda n: 1.7e9 + 5 * torch.rand(n),
}
TOLERANCE = {"atol": 1e-7, "rtol": 1e-7}


def shaken(name):
    kernel = KERNELS[name]()
    for p in kernel.parameters():
        p.data = 0.5 * torch.randn_like(p).double()
    return kernel


def textbook(kernel, X, y, noise, Xnew):
    seen = ~y.isnan()
    C, cross = (
        (kernel(X) + (noise * torch.ones_like(y)).diag())[seen][:, seen],
        kernel(X[seen], Xnew),
    )
    weights = torch.linalg.solve(C, cross)
    return log_normal(y[seen], C), weights.T @ y[seen], kernel(Xnew) - weights.T @ cross


def loss(model):
    return Trace_ELBO().differentiable_loss(model.model, model.guide)


# Far from zero, a kernel that grows with time leaves the dense matrix itself too few digits.
CASES = [
    (n, g)
    for n in KERNELS
    for g in GRIDS
    if n not in ("Brownian", "Linear", "mixture") or g not in ("huge", "extreme gaps")
]


@pytest.mark.parametrize(("name", "grid"), CASES)
def test_it_equals_the_dense_model(name, grid):
    (X, Xnew), y, kernel = (
        GRIDS[grid](40)[torch.randperm(40)].split([30, 10]),
        torch.randn(30),
        shaken(name),
    )
    X, y[[3, 17]] = X.sort().values if grid == "regular" else X, math.nan
    model = StateSpaceGP(X, y, kernel, likelihoods.Gaussian(0.3))
    evidence, loc, cov = textbook(kernel, X, y, model.likelihood.variance, Xnew)
    results = [
        (value, gradients(value, list(model.parameters()))) for value in (-loss(model), evidence)
    ]
    assert_close(*results, **TOLERANCE)
    assert_close(model(Xnew), (loc, cov.diag()), **TOLERANCE)
    assert_close(model(Xnew, full_cov=True), (loc, cov), **TOLERANCE)
    later = X.max() + torch.tensor([2.0, 0.0, 0.5])
    assert_close(model(later, full_cov=True), textbook(kernel, X, y, 0.3, later)[1:], **TOLERANCE)


@pytest.mark.parametrize(
    ("lengthscale", "error"), [(0.03, 1e-5), (0.15, 1e-6), (1.0, 1e-6), (30.0, 1e-6), (1e5, 1e-6)]
)
def test_periodic_is_within_its_tolerance(lengthscale, error):
    X, kernel = 1e9 + 9 * torch.rand(50), k.Periodic(1, 1.0, lengthscale, 1.3)
    prior = StateSpaceGP(X, X * math.nan, kernel)
    assert_close(prior(X, full_cov=True)[1], kernel(X), atol=error, rtol=0)


def test_a_changing_season_has_the_dense_gradients():
    X, y, kernel = (
        9 * torch.rand(40),
        torch.randn(40),
        k.Periodic(1, period=1.3) * k.Matern32(1, lengthscale=4.0),
    )
    models = StateSpaceGP(X, y, kernel), GPRegression(X, y, kernel)
    assert_close(
        *(gradients(loss(model), list(kernel.parameters())) for model in models),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("name", ["Matern32", "sum"])
def test_chunks_and_threads_change_nothing(name):
    """Copies of one short series, too far apart to see each other."""
    X, y, kernel = torch.randint(80, (25,)) / 8, torch.randn(2, 25), shaken(name)
    kernel = kernel if name == "Matern32" else kernel.kern0
    long = StateSpaceGP(
        (X + 1024 * torch.arange(4000)[:, None]).flatten(), y.repeat(1, 4000), kernel
    )
    short, threads = StateSpaceGP(X, y, kernel), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        results = [
            (value, gradients(value, list(kernel.parameters())))
            for value in (loss(long) / 4000, loss(short))
        ]
        assert_close(*results, **TOLERANCE)
        assert_close(long(X + 1024 * 1234), short(X), **TOLERANCE)
    finally:
        torch.set_num_threads(threads)


def test_every_derivative():
    X, y, Xnew = (torch.randn(n).requires_grad_() for n in (8, 8, 3))
    kernel, line = shaken("damped wave"), torch.nn.Linear(1, 1)
    found = []
    for model in (
        StateSpaceGP(X, y, kernel, None, lambda x: line(x[:, None])),
        GPRegression(X, y, kernel, None, lambda x: line(x[:, None])),
    ):
        wanted = [X, y, Xnew, *kernel.parameters(), *line.parameters()]
        first = torch.autograd.grad(loss(model), [*kernel.parameters()], create_graph=True)
        found.append(
            [
                gradients(value, wanted)
                for value in (loss(model), sum(first), sum(model(Xnew)).sum())
            ]
        )
        found[-1].append(gradients(loss(model), [y, *line.parameters()]))
    assert_close(*found, **TOLERANCE)


def test_known_noise_covariates_and_a_mean():
    X, y, noise, line = torch.randn(30, 3), torch.randn(30), torch.rand(30), torch.nn.Linear(3, 1)
    kernel = k.Matern32(1, active_dims=[1]) + k.Linear(2, active_dims=[0, 2])
    fast, dense = (
        StateSpaceGP(X, y, kernel, likelihoods.Gaussian(noise), line),
        GPRegression(X, y, kernel, noise, line),
    )
    assert_close(
        *(
            gradients(loss(model), [*kernel.parameters(), *line.parameters()])
            for model in (fast, dense)
        )
    )
    assert_close(fast.predict(X + 1, 0.2).interval(), dense.predict(X + 1, 0.2).interval())
    assert_close(
        fast.posterior().leave_one_out().interval(), dense.posterior().leave_one_out().interval()
    )


@pytest.mark.parametrize("likelihood", [likelihoods.Gaussian, likelihoods.Poisson])
def test_ragged_series_are_separate_models(likelihood):
    times, kernel, Xnew = (
        [9 * torch.rand(n) for n in (7, 1, 12)],
        shaken("damped wave"),
        torch.tensor([2.0, 11.0]),
    )
    values = [torch.randint(5, t.shape).numpy() for t in times]
    panel, alone = (
        StateSpaceGP(times, values, kernel, likelihood()),
        [StateSpaceGP(*pair, kernel, likelihood()) for pair in zip(times, values, strict=True)],
    )
    results = [
        (value, gradients(value, list(kernel.parameters())))
        for value in (loss(panel), sum(map(loss, alone)))
    ]
    assert_close(*results, atol=1e-3, rtol=0)
    for part in (0, 1):
        assert_close(
            panel(Xnew)[part],
            torch.stack([model(Xnew)[part] for model in alone]),
            atol=1e-3,
            rtol=0,
        )


def test_parts_updates_and_samples():
    X, y, Xnew = (
        9 * torch.rand(30).sort().values,
        torch.randn(2, 30),
        torch.tensor([4.0, 1.0, 4.2, 12.0]),
    )
    kernel, y[0, 5] = (
        shaken("damped wave").named("wave") + k.Linear(1) + 0.5 + k.WhiteNoise(1, 0.1),
        math.nan,
    )
    fast, dense = (
        kind(X, y, kernel, None, torch.sin).posterior() for kind in (StateSpaceGP, GPRegression)
    )
    for name, part in dense.parts().items():
        assert_close(fast.parts()[name](Xnew).interval(), part(Xnew).interval(), atol=1e-6, rtol=0)
    grown = StateSpaceGP(X[:10], y[:, :10], kernel, None, torch.sin).posterior()
    for rows in ([10], [12, 11], slice(20, 30), slice(13, 20)):
        grown = grown.update(X[rows], y[:, rows])
    assert_close(grown(Xnew).interval(), dense(Xnew).interval())
    assert_close(grown(Xnew[3:]).interval(), dense(Xnew[3:]).interval())
    loc, cov = GPRegression(X, y, kernel, None, torch.sin)(Xnew, full_cov=True)
    function = fast.sample_functions(5000)
    for draws in (
        fast(Xnew).sample((5000,)),
        torch.cat([function(Xnew[:2]), function(Xnew[2:])], -1),
    ):
        white = torch.linalg.solve_triangular(
            torch.linalg.cholesky(cov[0]), (draws - loc)[:, 0].T, upper=False
        )
        assert_close(white @ white.T / 5000, torch.eye(4), atol=0.08, rtol=0)


def test_appending_filters_only_the_new_point(monkeypatch):
    from pyrogp.native import kalman

    posterior = (
        StateSpaceGP(torch.arange(500.0), torch.randn(500), k.Matern32(1))
        .posterior()
        .update([500.0], [0.0])
    )
    forward, lengths = kalman.forward, []
    monkeypatch.setattr(
        kalman, "forward", lambda *args: lengths.append(len(args[1][1])) or forward(*args)
    )
    posterior.update([501.0], [1.0]).predict([502.0])
    assert lengths == [1, 1]


TARGETS = {
    "Binary": lambda f: (f + torch.randn_like(f) > 0).double(),
    "Poisson": lambda f: torch.poisson((f + 1).exp()),
    "NegativeBinomial": lambda f: torch.poisson((f + 1 + torch.randn_like(f) / 2).exp()),
    "StudentT": lambda f: f + 0.3 * torch.randn_like(f) + 8 * (torch.arange(len(f)) % 13 == 0),
    "Heteroscedastic": lambda f: f + torch.randn_like(f) * (f - 1).exp(),
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_optimum_is_the_variational_models(name):
    X = 12 * torch.rand(60)
    y = TARGETS[name](1.5 * X.sin())
    y[7] = math.nan
    fast, dense = (
        kind(X, y, k.Matern32(1), getattr(likelihoods, name)(), jitter=1e-10)
        for kind in (StateSpaceGP, VariationalGP)
    )
    reports = [gp.fit(model, tolerance=1e-4) for model in (fast, dense)]
    assert abs(reports[0].loss - reports[1].loss) < 1e-3
    assert_close(fast(X + 0.1), dense(X + 0.1), atol=5e-3, rtol=1e-2)
    assert_close(
        *(model.posterior().leave_one_out().log_prob(y) for model in (fast, dense)),
        atol=1e-2,
        rtol=1e-2,
    )


def test_counts_can_be_appended_trained_and_simulated():
    X = torch.linspace(0, 20, 80)
    y, kernel = TARGETS["Poisson"](X.sin()), k.Matern32(1)
    whole, early = (StateSpaceGP(X[:n], y[:n], kernel, likelihoods.Poisson()) for n in (80, 70))
    assert_close(
        early.posterior().update(X[70:], y[70:])([20.5]).interval(),
        whole.posterior()([20.5]).interval(),
        atol=0.01,
        rtol=0,
    )
    assert (
        abs(
            gp.train(whole, torch.optim.Adam(whole.parameters(), 0.1), num_steps=150)[-1]
            - gp.fit(whole).loss
        )
        < 0.01
    )
    draws = Predictive(pyro.poutine.uncondition(early.model), num_samples=200)()["y"]
    assert (
        abs(
            (draws > 0).double().mean()
            - (1 - (-(kernel.variance.sqrt() * torch.randn(9999)).exp()).exp()).mean()
        )
        < 0.05
    )


def test_priors_under_svi_and_nuts():
    X, y, kernel = 9 * torch.rand(30), torch.randn(30), k.Matern32(1).fix("variance")
    kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 0.5))
    fast, dense = (
        StateSpaceGP(X, y, kernel, likelihoods.Gaussian(0.5).fix()),
        GPRegression(X, y, kernel, 0.5),
    )
    assert (
        abs(loss(dense) - SVI(fast.model, fast.guide, pyro.optim.Adam({}), Trace_ELBO()).step())
        < 1e-9
    )
    (mcmc := MCMC(NUTS(fast.model, max_tree_depth=3), 10, 10, disable_progbar=True)).run()
    assert_close(*(model.posterior(mcmc.get_samples()).predict(X).mean for model in (fast, dense)))


def test_exact_regression_takes_this_route_by_itself():
    X, y, kernel = 50 * torch.rand(2100), torch.randn(2100), shaken("sum")
    model = GPRegression(X, y, kernel, 0.3)
    evidence, loc, cov = textbook(kernel, X, y, model.noise, X[:5] + 0.1)
    assert_close(
        *(
            (value, gradients(value, list(model.parameters())))
            for value in (-loss(model), evidence)
        ),
        **TOLERANCE,
    )
    assert_close(model(X[:5] + 0.1, full_cov=True), (loc, cov), **TOLERANCE)
    model.set_data(torch.arange(500_000.0), torch.ones(500_000))  # whose matrix would take 2 TB
    assert gp.train(model, num_steps=2) and model.predict(X).mean.isfinite().all()


def test_nothing_is_stale_and_no_noise_is_needed():
    X, y = torch.tensor([2.0, 0.0, 1.0, 1.0]), torch.tensor([1.0, 2.0, 3.0, 3.0])
    model = StateSpaceGP(X, y, k.Matern52(1), likelihoods.Gaussian(0.0))
    assert_close(model(X)[0], y, atol=1e-4, rtol=0)
    assert loss(model).isfinite()
    X.data.neg_()
    assert_close(model(X)[0], y, atol=1e-4, rtol=0)


def test_float32_data_get_float64_arithmetic(float32):
    X = 2000 + torch.arange(300) / 128
    y, kernel = (5 * X).sin(), lambda: k.Matern52(1, 100.0, 3.0)
    narrow, wide = (
        StateSpaceGP(X.to(d), y.to(d), kernel(), likelihoods.Gaussian(1e-4))
        for d in (torch.float32, torch.float64)
    )
    assert_close(narrow(X), tuple(part.float() for part in wide(X)), atol=1e-4, rtol=1e-3)
    assert_close(loss(narrow), loss(wide).float(), atol=0, rtol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "width", "message"),
    [
        (lambda: k.RBF(1), 1, "RBF has no state-space form.*Matern52"),
        (lambda: k.Matern32(1) + k.Polynomial(1), 1, "Polynomial.*Linear"),
        (lambda: k.Matern32(2), 2, "several columns"),
        (lambda: k.Matern32(1) + k.Matern32(1, active_dims=[1]), 2, "one time"),
        (lambda: k.Periodic(1, lengthscale=1e-3), 1, "limit is 512"),
        (lambda: type("Mine", (k.Matern32,), {"_profile": k.RBF._profile})(1), 1, "Mine has no"),
        (lambda: torch.cdist, 1, "plain function"),
    ],
)
def test_other_kernels_are_refused(kernel, width, message):
    with pytest.raises(ValueError, match=message):
        StateSpaceGP(torch.rand(5, width), torch.rand(5), kernel())


@pytest.mark.parametrize("name", ["Matern52", "damped wave", "mixture"])
def test_a_frozen_posteriors_slopes_need_no_dense_matrix(name, monkeypatch):
    X, y, kernel, Xnew = (
        9 * torch.rand(30),
        torch.randn(2, 30),
        shaken(name),
        (12 * torch.rand(4)).requires_grad_(),
    )
    fast, dense = (kind(X, y, kernel).posterior() for kind in (StateSpaceGP, GPRegression))
    function = fast.sample_functions(3)
    assert all(gradients(function(Xnew + shift).sum(), [Xnew])[0].all() for shift in (0, 0.3))
    monkeypatch.setattr("pyrogp.posterior.series.dense_system", None)
    assert_close(
        *(gradients(posterior(Xnew).quantile(0.9).sum(), [Xnew]) for posterior in (fast, dense))
    )


def test_kernels_that_grow_with_unix_times():
    X, y, noise = 1.7e9 + 10 * torch.arange(200.0), torch.randn(200), likelihoods.Gaussian(0.01)
    with pytest.raises(ValueError, match="subtract an origin"):
        StateSpaceGP(X, y, k.Linear(1) + k.Matern32(1), noise)(X)
    function = StateSpaceGP(X, y, k.Brownian(1), noise).posterior()(X[:3])
    assert_close(function.sample((4000,)).var(0), function.variance, atol=0, rtol=0.1)


@pytest.mark.parametrize("noise", [1e-8, 1e-3])
@pytest.mark.parametrize("name", ["Matern52", "product", "Cosine", "Linear"])
def test_samples_on_a_fine_grid(name, noise):
    X = 9 * torch.rand(20)
    function = StateSpaceGP(X, X.sin(), shaken(name), likelihoods.Gaussian(noise)).posterior()(
        torch.linspace(0, 12, 1500)
    )
    assert_close(function.sample((1000,)).std(0), function.stddev, atol=2e-3, rtol=0.15)


def test_a_grown_posterior_pickles():
    posterior = StateSpaceGP([[0.0, 1.0], [0.5]], [[1.0, 2.0], [3.0]], k.Matern32(1)).posterior()
    for t in range(2, 400):
        posterior = posterior.update([[t], [t + 0.5]], [[0.0], [1.0]])
    assert_close(
        pickle.loads(pickle.dumps(posterior))([1.0, 500.0]).mean, posterior([1.0, 500.0]).mean
    )
