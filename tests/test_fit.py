"""`fit` converges with no tuning, in any unit, and says so when it does not."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import elbo, gradients, sine
from pyro.nn import PyroSample
from statsmodels.datasets import co2
from torch.testing import assert_close

import pyrogp as gp
from pyrogp import likelihoods
from pyrogp.easyguide import easy_guide
from pyrogp.kernels import RBF, Matern52, Periodic, RationalQuadratic, Separate
from pyrogp.models import GPRegression, SparseGPRegression, VariationalGP, VariationalSparseGP


def noisy(size=60):
    X = 5 * torch.rand(size)
    return X, (2 * X).sin() + 0.3 * torch.randn(size)


@pytest.fixture(scope="module")
def mauna_loa():
    monthly = co2.load_pandas().data["co2"].resample("MS").mean()
    years = monthly.index.year + monthly.index.month / 12
    return torch.tensor(years.values), torch.tensor(monthly.values)


@pytest.mark.parametrize(
    ("end", "dtype"),
    [*((end, torch.float64) for end in range(1985, 2001, 3)), (1990, torch.float32)],
)
def test_raw_co2_in_calendar_years(mauna_loa, end, dtype):
    X, y = (part.to(dtype) for part in mauna_loa)
    kernel = RBF(1) + RBF(1) * Periodic(1) + RationalQuadratic(1) + RBF(1)
    past = end >= X
    ahead = ~past & (end + 1 >= X)
    model = GPRegression(X[past], y[past], kernel)
    assert gp.fit(model).converged
    assert kernel.kern0.kern0.kern1.kern1.period.item() == pytest.approx(1, abs=0.002)
    mean = model.predict(X[ahead]).mean
    assert mean.dtype == dtype and (mean - y[ahead]).square().mean().sqrt() < 1.5


TARGETS = {
    "Gaussian": lambda f: f + 0.3 * torch.randn_like(f),
    "StudentT": lambda f: f + 0.1 * dist.StudentT(2.0).sample(f.shape),
    "Binary": lambda f: torch.bernoulli((4 * f).sigmoid()),
    "Poisson": lambda f: torch.poisson((3 * f + 4).exp()),
    "NegativeBinomial": lambda f: dist.NegativeBinomial(3.0, logits=f + 1).sample(),
    "MultiClass": lambda f: dist.Categorical(logits=3 * torch.stack([f, -f, 0 * f], 1)).sample(),
    "Heteroscedastic": lambda f: 100 * f + 10 * (1.5 * f).exp() * torch.randn_like(f),
}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", TARGETS)
def test_adam_cannot_improve_on_a_fitted_variational_model(name, sparse):
    X = 5 * torch.rand(70)
    y = TARGETS[name]((2 * X).sin()).double()
    y[3] = math.nan
    kernel = Separate(Matern52(1), Matern52(1)) if name == "Heteroscedastic" else Matern52(1)
    likelihood = likelihoods.MultiClass(3) if name == "MultiClass" else getattr(likelihoods, name)()
    if sparse:
        model = VariationalSparseGP(X, y, kernel, X[:15], likelihood, whiten=True)
    else:
        model = VariationalGP(X, y, kernel, likelihood, whiten=True)
    report = gp.fit(model)
    assert report.converged and report.loss == pytest.approx(-elbo(model).item())
    losses = gp.train(model, torch.optim.Adam(model.parameters(), 1e-3), num_steps=150)
    assert min(losses) > report.loss - 0.05


def test_the_gaussian_models_find_one_optimum():
    X, y = noisy()
    models = [
        GPRegression(X, y, RBF(1)),
        SparseGPRegression(X, y, RBF(1), X[:25]),
        VariationalGP(X, y, RBF(1), likelihoods.Gaussian()),
        VariationalSparseGP(X, y, RBF(1), X[:25], likelihoods.Gaussian()),
    ]
    losses = [gp.fit(model).loss for model in models]
    assert losses == pytest.approx([losses[0]] * 4, abs=0.01)
    assert [-elbo(model).item() for model in models] == pytest.approx(losses)
    assert not models[2].whiten and 0.05 < models[3].likelihood.variance < 0.15
    assert all(g.abs() < 1e-3 for g in gradients(elbo(models[0]), models[0].parameters()))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("origin", "x_unit", "y_unit"), [(1.7e9, 1e5, 1e6), (0, 1e-7, 1e-6)])
def test_units_do_not_matter(origin, x_unit, y_unit, sparse):
    X, y = noisy()
    means = []
    for inputs, unit in [(X, 1), (origin + x_unit * X, y_unit)]:
        if sparse:
            model = SparseGPRegression(inputs, unit * y, RBF(1), inputs[:12])
        else:
            model = GPRegression(inputs, unit * y, RBF(1))
        assert gp.fit(model).converged
        means.append(model.predict(inputs).mean / unit)
    assert_close(*means, atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_data_without_noise(dtype):
    X, y = (part.to(dtype) for part in sine(40))
    model = GPRegression(X, y, RBF(1))
    assert gp.fit(model).converged
    assert model.X is X and model.noise.dtype == dtype
    assert_close(model.predict(X[:-1] + 0.05).mean, (X[:-1] + 0.05).sin(), atol=1e-4, rtol=0)


def test_a_network_outside_the_model_keeps_float32(float32):
    X, y = noisy()
    network = torch.nn.Linear(1, 1)
    assert gp.fit(GPRegression(X, y, RBF(1), mean_function=lambda X: network(X[:, None]))).converged


def test_fixed_values_stay_and_priors_count():
    model = VariationalSparseGP(*noisy(), RBF(1), torch.arange(6.0), likelihoods.Gaussian())
    model.fix("Xu", "kernel.variance")
    model.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 0.01))
    report = gp.fit(model)
    assert report.converged and report.loss == pytest.approx(-elbo(model).item())
    assert model.Xu.tolist() == list(range(6)) and model.kernel.variance == 1
    assert model.kernel.lengthscale.item() == pytest.approx(1, abs=0.02)


def test_stopping_early_is_reported():
    model = GPRegression(*noisy(), RBF(1))
    with pytest.warns(RuntimeWarning, match="still improving after max_steps=2"):
        report = gp.fit(model, max_steps=2)
    assert not report.converged and report.steps == 2
    assert report.loss == report.losses[-1] == pytest.approx(-elbo(model).item())


def test_an_objective_with_no_minimum_is_reported():
    with pytest.warns(RuntimeWarning, match="Did not converge"):
        assert not gp.fit(GPRegression(torch.arange(9.0), torch.zeros(9), RBF(1))).converged


def test_an_interrupt_keeps_the_best_point(float32):
    calls = iter(range(10**6))

    def mean(X):
        if torch.is_grad_enabled() and next(calls) == 8:
            raise KeyboardInterrupt
        return 0.0

    model = VariationalGP(*noisy(), RBF(1), likelihoods.Gaussian(), mean)
    with pytest.warns(RuntimeWarning, match="interrupted"):
        report = gp.fit(model)
    assert report.loss < report.losses[0] and not model.whiten
    assert model.predict(model.X).mean.dtype == torch.float32


def test_guides():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    point = easy_guide(model)(lambda self, y: self.map_estimate("z"))

    @easy_guide(model)
    def gaussian(self, y):
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 0.5**0.5))

    assert all(gp.fit(guide, torch.tensor(3.0)).converged for guide in (point, gaussian))
    assert point.z.item() == pytest.approx(1.5)
    assert pyro.param("loc").item() == pytest.approx(1.5, abs=0.1)


MODELS = {
    "exact": lambda X, y, kernel, **options: GPRegression(X, y, kernel, **options),
    "sparse": lambda X, y, kernel, **options: SparseGPRegression(X, y, kernel, X[:20], **options),
    "variational": lambda X, y, kernel, **options: VariationalGP(
        X, y, kernel, likelihoods.Gaussian(), **options
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_learned_mean_does_not_depend_on_units(name):
    X, y = noisy()
    slopes = []
    for origin, unit in [(0, 1), (1.7e9, 1e4), (2000, 1e-4)]:
        line = torch.nn.Linear(1, 1)
        targets = unit * (y + 3 * X + 10)
        model = MODELS[name](origin + X[:, None], targets, RBF(1), mean_function=line)
        assert gp.fit(model).converged
        slopes.append(line.weight.item() / unit)
    assert slopes == pytest.approx([slopes[0]] * 3, abs=0.02) and 2.5 < slopes[0] < 3.5


@pytest.mark.parametrize("name", MODELS)
def test_a_large_offset_does_not_become_noise(name):
    X, y = noisy()
    models = [MODELS[name](X, y + offset, RBF(1) + gp.kernels.Constant(1)) for offset in (10, 1e4)]
    assert all(gp.fit(model).converged for model in models)
    assert_close(*(model.predict(X).stddev for model in models), rtol=0.02, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_float32_does_not_spoil_a_fit(name, float32):
    X, y = noisy()
    models = [
        MODELS[name](X.to(dtype), 3000 + y.to(dtype), RBF(1) + gp.kernels.Constant(1))
        for dtype in (torch.float32, torch.float64)
    ]
    report, _ = map(gp.fit, models)
    assert ("now in float64" in report.message) == (models[0].X.dtype == torch.float64)
    intervals = [model.predict(X).interval() for model in models]
    assert_close(*intervals, atol=0.03, rtol=0, check_dtype=False)


def test_an_offset_beyond_the_precision_is_reported():
    X, y = noisy()
    with pytest.warns(RuntimeWarning, match="Did not converge"):
        gp.fit(GPRegression(X, y + 1e8, RBF(1) + gp.kernels.Constant(1)))


@pytest.mark.parametrize("name", MODELS)
def test_a_second_fit_follows_new_units_and_any_grad_mode(name):
    X, y = noisy()
    model = MODELS[name](X, y, RBF(1))
    with torch.inference_mode():
        first = gp.fit(model).loss
    model.set_data(X, 1000 * y)
    with torch.no_grad():
        assert gp.fit(model).loss == pytest.approx(first + 60 * math.log(1000), abs=0.05)


def test_varying_noise_under_one_kernel_does_not_depend_on_units():
    X = 5 * torch.rand(70)
    y = TARGETS["Heteroscedastic"]((2 * X).sin())
    losses = []
    for unit in (1e-3, 1e3):
        model = VariationalGP(X, unit * y, RBF(1), likelihoods.Heteroscedastic())
        losses.append(gp.fit(model).loss - len(y) * math.log(unit))
    assert losses[0] == pytest.approx(losses[1], abs=0.02)
    assert losses[0] < gp.fit(GPRegression(X, y, RBF(1))).loss - 5
