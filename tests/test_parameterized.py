import copy
import gc
import math
import pickle
import weakref

import pyro
import pyro.contrib.gp
import pyro.distributions as dist
import pytest
import torch
from oracles import elbo, gradients, log_normal, rbf, sine
from pyro import poutine
from pyro.infer import SVI, JitTrace_ELBO, Trace_ELBO, TraceMeanField_ELBO
from pyro.nn import PyroSample
from torch.testing import assert_close

import pyrogp as gp
from pyrogp.kernels import RBF, Periodic
from pyrogp.models import GPRegression


def run_svi(model, steps=5, loss=None, optimizer=None):
    optimizer = optimizer or pyro.optim.Adam({"lr": 0.01})
    svi = SVI(model.model, model.guide, optimizer, loss or Trace_ELBO())
    return [svi.step() for _ in range(steps)]


TRAINERS = [run_svi, lambda model: gp.train(model, num_steps=5)]


def with_prior(family=dist.Delta):
    kernel = RBF(1)
    kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    kernel.autoguide("lengthscale", family)
    return GPRegression(*sine(6), kernel)


@pytest.mark.parametrize("library", [gp, pyro.contrib.gp])
@pytest.mark.parametrize("train", TRAINERS)
def test_two_models_never_meet(train, library):
    first = GPRegression(*sine(6), library.kernels.RBF(1))
    second, losses = copy.deepcopy(first), train(first)
    assert losses[-1] < losses[0]
    assert train(second) == losses
    assert not pyro.get_param_store()


def test_a_users_parameter_of_the_same_name_stays_apart():
    pyro.param("noise", torch.tensor(7.0))
    model = GPRegression(*sine(6), RBF(1))
    run_svi(model)
    model.noise = PyroSample(dist.Exponential(1.0))
    assert pyro.param("noise") == 7


@pytest.mark.parametrize("loss", [Trace_ELBO, TraceMeanField_ELBO, JitTrace_ELBO])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_svi_takes_the_steps_that_train_takes(loss):
    for _ in range(2):
        model = with_prior()
        expected = gp.train(copy.deepcopy(model), num_steps=5)
        assert run_svi(model, loss=loss(ignore_jit_warnings=True)) == pytest.approx(expected)


def test_pyros_optimizers_know_the_names_and_keep_nothing_alive():
    model = GPRegression(*sine(6), RBF(1))
    optimizer = pyro.optim.Adam(lambda name: {"lr": 0.0 if name == "noise" else 0.1})
    run_svi(model, optimizer=optimizer)
    assert model.noise == 1 and model.kernel.variance != 1
    assert set(optimizer.get_state()) == {"noise", "kernel.variance", "kernel.lengthscale"}
    parameter = weakref.ref(model.noise_unconstrained)
    del model, optimizer
    gc.collect()
    assert parameter() is None


@pytest.mark.parametrize("train", TRAINERS)
def test_fixed_stays_fixed(train):
    model = GPRegression(*sine(9), RBF(1) * Periodic(1))
    model.fix("kernel.kern1.variance", noise=0.3).kernel.kern1.fix(period=2.0)
    model.kernel.kern0.lengthscale_unconstrained.requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    train(model)
    moved = {name for name, value in model.state_dict().items() if value != before[name]}
    assert moved == {
        "kernel.kern0.variance_unconstrained",
        "kernel.kern1.lengthscale_unconstrained",
    }
    assert "period=2 (fixed)" in repr(model)
    train(model.unfix("noise"))
    assert model.noise.item() != pytest.approx(0.3)
    with pytest.raises(ValueError, match="no parameter 'perod'"):
        model.fix("perod")


def test_momentum_does_not_move_a_frozen_parameter():
    model, optimizer = GPRegression(*sine(6), RBF(1)), pyro.optim.Adam({"lr": 0.1})
    run_svi(model, optimizer=optimizer)
    before = model.noise_unconstrained.requires_grad_(False).item()
    run_svi(model, optimizer=optimizer)
    assert model.noise_unconstrained == before


@pytest.mark.parametrize("train", TRAINERS)
def test_after_training_an_attribute_is_its_estimate(train):
    model = with_prior()
    train(model)
    assert model.kernel.lengthscale == model.kernel.lengthscale_map
    model.kernel.lengthscale = 2.0
    X, y = sine(6)
    prior = dist.LogNormal(0.0, 1.0).log_prob(torch.tensor(2.0))
    covariance = model.kernel.variance * rbf(X, X, 2.0) + model.noise * torch.eye(6)
    assert_close(elbo(model), prior + log_normal(y, covariance))


def test_a_scalar_prior_broadcasts():
    kernel = RBF(2, lengthscale=[1.0, 2.0])
    kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    assert kernel.lengthscale.unique().shape == kernel.lengthscale_map.shape == (2,)
    with pytest.raises(ValueError, match="The prior on lengthscale has shape"):
        kernel.lengthscale = PyroSample(dist.LogNormal(torch.zeros(3), 1.0))
    assert kernel.lengthscale.shape == (2,)


@pytest.mark.parametrize("family", [dist.Delta, dist.Normal, dist.MultivariateNormal])
def test_parameter_and_site_names_are_pyros(family):
    found = []
    for library in (gp, pyro.contrib.gp):
        kernel = library.kernels.RBF(2, lengthscale=torch.ones(2))
        kernel.lengthscale = PyroSample(dist.LogNormal(torch.zeros(2), 1.0).to_event(1))
        kernel.autoguide("lengthscale", family)
        model = library.models.GPRegression(torch.eye(2), torch.ones(2), kernel)
        model._pyro_name, model.kernel = "GP", kernel
        traces = [poutine.trace(half).get_trace() for half in (model.guide, model.model)]
        found.append([set(model.state_dict()), *(set(trace.nodes) for trace in traces)])
    assert found[0] == found[1]


@pytest.mark.parametrize("family", [dist.Normal, dist.MultivariateNormal])
def test_the_jacobian_counts_in_the_mean_field_elbo(family):
    """A standard normal guide on the logarithm is the prior, so only the likelihood is left."""
    model = with_prior(family)
    model.kernel.lengthscale_loc.data.zero_()
    pyro.set_rng_seed(1)
    X, y = sine(6)
    expected = log_normal(y, rbf(X, X, torch.randn(()).exp()) + torch.eye(6))
    pyro.set_rng_seed(1)
    assert_close(elbo(model), expected)


def test_a_refused_guide_changes_nothing():
    model = with_prior()
    before = elbo(model)
    with pytest.raises(NotImplementedError):
        model.kernel.autoguide("lengthscale", dist.Gamma)
    with pytest.raises(ValueError, match="variance has no prior"):
        model.kernel.autoguide("variance", dist.Normal)
    assert elbo(model) == before


def test_one_kernel_with_a_prior_serves_two_models_and_pickles():
    first = with_prior()
    first.kernel(first.X)
    second = GPRegression(*sine(6), first.kernel + first.kernel)
    values = [elbo(model).item() for model in (first, second, first, second)]
    assert values[:2] == values[2:] and all(map(math.isfinite, values))
    run_svi(second)
    assert elbo(pickle.loads(pickle.dumps(second))) == elbo(second)


def test_a_sampled_value_keeps_its_gradient_in_a_constructor():
    X, scale = torch.arange(3.0), torch.tensor(2.0, requires_grad=True)
    with poutine.trace():
        ours = RBF(1, lengthscale=scale)(X).sum()
    assert_close(gradients(ours, [scale]), gradients(rbf(X, X, scale).sum(), [scale]))


def test_printing_shows_values_and_draws_nothing():
    model = with_prior(dist.Normal)
    model.kernel.lengthscale_loc.data.zero_()
    state = torch.get_rng_state()
    assert "lengthscale=1 (centre of Normal guide, LogNormal prior)" in repr(model)
    assert torch.equal(state, torch.get_rng_state())
