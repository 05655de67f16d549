"""Predictions under Pyro's handlers, against a model that was built with the same values."""

import pyro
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
    with poutine.trace(), handler(data={SITE: torch.tensor(5.0)}):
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
