"""Predictions under Pyro's handlers, against a model that was built with the same values."""

import pyro
import pyro.contrib.autoname
import pyro.contrib.gp
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.nn import PyroSample
from torch.testing import assert_close

import pyrogp as gp
from pyrogp import models

X = torch.linspace(0, 10, 15, dtype=torch.float64)
Y, XNEW, SITE = X.sin(), X[:3] + 0.3, "kernel.lengthscale"


def variational(kernel):
    model = models.VariationalSparseGP(X, Y, kernel, X[::3], gp.likelihoods.Gaussian())
    model.u_loc.data = Y[::3].clone()
    return model


MODELS = {
    "exact": lambda kernel: models.GPRegression(X, Y, kernel),
    "sparse": lambda kernel: models.SparseGPRegression(X, Y, kernel, X[::3]),
    "state space": lambda kernel: models.StateSpaceGP(X, Y, kernel),
    "Vecchia": lambda kernel: models.VecchiaGP(X, Y, kernel),
    "variational": variational,
}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def build(request):
    def build(lengthscale, prior=False):
        kernel = gp.kernels.Matern32(1, lengthscale=lengthscale)
        if prior:
            kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
            kernel.lengthscale = lengthscale
        return request.param(kernel)

    return build


def replaying(data):
    return poutine.replay(trace=poutine.trace(pyro.sample).get_trace(SITE, dist.Delta(data[SITE])))


@pytest.mark.parametrize("handler", [poutine.substitute, poutine.condition, poutine.do, replaying])
def test_predict_takes_the_value_that_a_handler_supplies(build, handler):
    model = build(1.0, prior=handler is not poutine.substitute)
    supplying = handler(data={SITE: torch.tensor(5.0)})
    with poutine.trace(), supplying:
        inside = model.predict(XNEW)
        with poutine.block(hide=[SITE]):
            hidden = model.predict(XNEW)
    assert_close(inside.mean, build(5.0).predict(XNEW).mean)
    assert_close(hidden.mean, build(1.0).predict(XNEW).mean)
    assert_close(model.predict(XNEW).mean, hidden.mean)


def test_predict_inside_predictive(build):
    model = build(1.0, prior=True)

    def two_predictions():
        for name in "ab":
            pyro.deterministic(name, model.predict(XNEW).mean)

    found = Predictive(two_predictions, {SITE: torch.tensor([2.0, 5.0])})()["b"]
    assert_close(found, torch.stack([build(value).predict(XNEW).mean for value in (2.0, 5.0)]))


def test_a_posterior_ignores_later_handlers(build):
    posterior = build(1.0).posterior()
    with poutine.trace() as tracer, poutine.replay(params={SITE: build(5.0).kernel.lengthscale}):
        found = posterior.predict(XNEW).mean
    assert_close(found, build(1.0).predict(XNEW).mean)
    assert not tracer.trace.nodes


def test_predict_leaves_none_of_pyros_kernel_in_the_store():
    for lengthscale in (1.0, 3.0):
        found, expected = (
            models.GPRegression(X, Y, library.kernels.RBF(1, lengthscale=torch.tensor(lengthscale)))
            for library in (pyro.contrib.gp, gp)
        )
        assert_close(found.predict(XNEW).mean, expected.predict(XNEW).mean)
        assert not pyro.get_param_store().keys()


def test_vectorized_draws_of_latent_inputs_are_refused():
    model = models.GPLVM(models.GPRegression(X[:, None], Y, gp.kernels.RBF(1)))
    with pytest.raises(ValueError, match="vectorize_particles=False"):
        Trace_ELBO(2, 0, vectorize_particles=True).loss(model.model, model.guide)


def test_vectorized_draws_of_a_prior_are_refused(build):
    model = build(1.0, prior=True)
    with pytest.raises(ValueError, match="vectorize_particles=False"):
        Trace_ELBO(2, 0, vectorize_particles=True).loss(model.model, model.guide)
    with pytest.raises(ValueError, match="parallel=False"):
        Predictive(model.model, num_samples=2, parallel=True)()


def test_predict_takes_the_draw_of_the_present_trace(build):
    model = build(1.0, prior=True)

    def program():
        with pyro.contrib.autoname.scope(prefix="outer"):
            model.guide() if hasattr(model, "u_loc") else model.model()
        return model.posterior().snapshots[0].belief.kernel.lengthscale

    model.kernel.autoguide("lengthscale", dist.Normal)
    trace = poutine.trace(program).get_trace()
    assert trace.nodes["_RETURN"]["value"] == trace.nodes[f"outer/{SITE}"]["value"]


def test_a_gp_inside_a_mean_function_keeps_its_own_values(build):
    inner, outer = build(1.0, prior=True), build(2.0, prior=True)
    expected, seen = inner.predict(X).mean, []
    outer.mean_function = lambda x: seen.append(inner.predict(x).mean) or seen[-1]
    Trace_ELBO().loss(outer.model, outer.guide)
    assert_close(seen[-1], expected)


def test_predict_takes_the_latent_values_inside_predictive():
    model, draws = variational(gp.kernels.RBF(1)), {"u": torch.randn(3, 5, dtype=X.dtype)}

    def program():
        model.model()
        pyro.deterministic("mean", model.predict(XNEW).mean)

    K, cross = model.kernel(X[::3]), model.kernel(X[::3], XNEW)
    expected = draws["u"] @ torch.linalg.solve(K, cross)
    assert_close(Predictive(program, draws)()["mean"], expected, atol=1e-5, rtol=0)


class Level(pyro.nn.PyroModule):
    def __init__(self, height):
        super().__init__()
        self.height = height

    def forward(self, x):
        return self.height + 0 * x


def test_a_prior_with_no_guide_needs_draws():
    level = Level(PyroSample(dist.Normal(0.0, 3.0)))
    model = models.GPRegression(X, Y, gp.kernels.RBF(1), mean_function=level)
    for call in (model.posterior, lambda: gp.fit(model)):
        with pytest.raises(ValueError, match="height' is random and has no guide"):
            call()
    far = model.posterior({"mean_function.height": [5.0]})([100.0])
    assert far.mean.item() == pytest.approx(5)


def test_a_prior_in_pyros_kernel_has_its_estimate():
    kernel = pyro.contrib.gp.kernels.RBF(1)
    kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    model = models.GPRegression(X, Y, kernel)
    lengthscale = kernel.lengthscale_map.detach()
    expected = models.GPRegression(X, Y, gp.kernels.RBF(1, None, lengthscale))(XNEW)[0]
    assert_close(model(XNEW)[0], expected)
    assert_close(model.predict(XNEW).mean, expected)


def test_a_guest_inside_a_plain_module_leaves_the_store():
    mean = torch.nn.Sequential(Level(pyro.nn.PyroParam(torch.tensor(0.5))))
    model = models.GPRegression(X, Y, gp.kernels.RBF(1), mean_function=mean)
    gp.train(model, num_steps=3)
    model.predict(XNEW)
    assert not pyro.get_param_store().keys() and mean(X)[0] != 0.5


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda x: pyro.sample("a", dist.Normal(0.0, 1.0)) + 0 * x, "samples 'a'"),
        (lambda x: torch.randn(()) + 0 * x, "it is random"),
    ],
)
def test_a_random_mean_function_is_refused(mean, message):
    with pytest.raises(ValueError, match=message):
        models.GPRegression(X, Y, gp.kernels.RBF(1), mean_function=mean).predict(XNEW)


@pytest.mark.parametrize("part", ["kernel", "mean function"])
def test_a_posterior_notices_that_a_closure_has_changed(part):
    slope = torch.tensor(1.0)
    kernel, line = gp.kernels.RBF(1), lambda x: slope * x
    if part == "kernel":
        model = models.GPRegression(X, Y, gp.kernels.Warping(kernel, line))
    else:
        model = models.GPRegression(X, Y, kernel, mean_function=line)
    posterior = model.posterior()
    slope *= 3
    with pytest.raises(ValueError, match=f"The {part} no longer gives"):
        posterior(XNEW)
    assert_close(model.predict(XNEW).mean, model(XNEW)[0])
