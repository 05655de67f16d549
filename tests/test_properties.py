"""Properties that every model must have, on seeded random problems."""

import copy
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from oracles import elbo
from pyro.nn import PyroSample
from torch.testing import assert_close

import pyrogp as gp
from pyrogp import kernels as k
from pyrogp import likelihoods, models

MODELS = {
    "exact": lambda X, y, kernel, noise: models.GPRegression(X, y, kernel, noise),
    "sparse": lambda X, y, kernel, noise: models.SparseGPRegression(
        X, y, kernel, spread_over(X), noise
    ),
    "neighbours": lambda X, y, kernel, noise: models.VecchiaGP(
        X, y, kernel, noise, num_neighbors=60
    ),
    "series": lambda X, y, kernel, noise: models.StateSpaceGP(
        X, y, kernel, likelihoods.Gaussian(noise)
    ),
    "robust series": lambda X, y, kernel, noise: models.StateSpaceGP(
        X, y, kernel, likelihoods.StudentT(noise, 8.0)
    ),
    "variational": lambda X, y, kernel, noise: models.VariationalGP(
        X, y, kernel, likelihoods.Gaussian(noise), whiten=True
    ),
    "both": lambda X, y, kernel, noise: models.VariationalSparseGP(
        X, y, kernel, spread_over(X), likelihoods.Gaussian(noise), whiten=True
    ),
}
KERNELS = [
    lambda v, unit: k.Matern32(1, v, unit),
    lambda v, unit: k.Exponential(1, v, 2 * unit) + k.Constant(1, v),
    lambda v, unit: k.Matern52(1, v, 3 * unit) * k.Cosine(1, 1.0, unit),
    lambda v, unit: k.Season(1, v, 2.5 * unit, 2) + k.WhiteNoise(1, v / 10),
]
each_model = pytest.mark.parametrize("name", MODELS)
each_kernel = pytest.mark.parametrize("number", range(len(KERNELS)))


def spread_over(X):
    X = torch.as_tensor(X).double()
    return torch.linspace(X.min(), X.max(), 5) if len(X) else torch.arange(5.0)


def problem(size=20):
    X = torch.randint(6 * 64, (size,)) / 64  # exact under the shifts below
    return X, X.sin() + 0.3 * torch.randn(size), torch.tensor([0.25, 3.0, 8.0])


def settled(name, X, y, kernel, noise=0.1):
    """A model with its best belief, at these hyperparameters."""
    model = MODELS[name](X, y, kernel, noise)
    if name in ("variational", "both"):
        model.kernel.fix(), model.likelihood.fix()
        gp.fit(model.fix("Xu") if name == "both" else model)
    return model


@each_model
@each_kernel
@pytest.mark.parametrize(
    ("shift", "unit", "height"), [(2.0**31, 1.0, 1.0), (0.0, 1e-9, 1e6), (0.0, 1e9, 1e-6)]
)
def test_origin_and_units(name, number, shift, unit, height):
    X, y, Xnew = problem()
    plain = settled(name, X, y, KERNELS[number](1.0, 1.0))
    moved = settled(
        name, shift + unit * X, height * y, KERNELS[number](height**2, unit), 0.1 * height**2
    )
    loc, var = moved(shift + unit * Xnew)
    assert_close((loc / height, var / height**2), plain(Xnew), atol=1e-4, rtol=0)
    assert_close(elbo(moved) + len(y) * math.log(height), elbo(plain), atol=1e-4, rtol=0)


@each_model
@each_kernel
def test_order_and_gaps(name, number):
    (X, y, Xnew), order, kernel = problem(), torch.randperm(23), KERNELS[number](1.0, 1.0)
    plain = settled(name, X, y, kernel)
    mixed = settled(
        name, torch.cat([X, X[:3]])[order], torch.cat([y, y[:3] * math.nan])[order], kernel
    )
    assert_close((mixed(Xnew), elbo(mixed)), (plain(Xnew), elbo(plain)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "robust series"])
def test_two_copies_of_a_point_halve_its_noise(name):
    X, y, Xnew = problem()
    twice, once = (
        settled(name, X.repeat(2), y.repeat(2), k.Matern32(1), 0.2),
        settled(name, X, y, k.Matern32(1), 0.1),
    )
    assert_close(twice(Xnew), once(Xnew), atol=1e-4, rtol=0)


@each_model
@pytest.mark.parametrize(
    ("variance", "unit", "noise"),
    [(1.0, 1e-12, 0.1), (1.0, 1e12, 0.1), (1e-20, 1.0, 1.0), (1.0, 1.0, 1e20), (1e4, 30.0, 1e-6)],
)
def test_extreme_hyperparameters_stay_finite(name, variance, unit, noise):
    X, y, Xnew = problem()
    model = MODELS[name](X, y, k.Matern52(1, variance, unit), noise)
    loc, var = model(torch.cat([X, Xnew]))
    assert loc.isfinite().all() and (var >= 0).all() and var.isfinite().all()
    assert math.isfinite(gp.train(model, num_steps=2)[-1])


@each_model
@pytest.mark.parametrize("size", [0, 1])
def test_no_rows_and_one_row(name, size):
    X, y, Xnew = problem(size)
    model = MODELS[name](X, y, k.Matern32(1), 0.1)
    assert model.predict(Xnew[:0]).mean.shape == model(Xnew[:0])[1].shape == (0,)
    assert model.predict(Xnew).sample((2,)).shape == (2, 3)
    if size:
        assert math.isfinite(gp.train(model, num_steps=2)[-1])
    else:
        assert_close(model(Xnew), (torch.zeros(3), torch.ones(3)), atol=1e-5, rtol=0)


@each_model
@pytest.mark.parametrize(
    "change",
    [
        lambda X, y: (X.float(), y),
        lambda X, y: (X.long().numpy(), y.tolist()),
        lambda X, y: (X.half(), y.float()),
    ],
)
def test_mixed_types(name, change):
    X, y, Xnew = problem()
    X = X.round()
    found, expected = (MODELS[name](*data, k.Matern32(1), 0.1) for data in (change(X, y), (X, y)))
    assert_close(found(Xnew.float().numpy()), expected(Xnew), atol=1e-3, rtol=0, check_dtype=False)
    assert_close(gp.train(found, num_steps=2), gp.train(expected, num_steps=2), atol=0, rtol=1e-2)


@each_model
def test_nothing_is_stale_and_nothing_of_the_callers_changes(name):
    X, y, Xnew = problem()
    given = X.clone(), y.clone(), torch.tensor(0.1)
    model = MODELS[name](*given[:2], k.Matern32(1), given[2])
    gp.train(model, num_steps=3)
    assert_close(given, (X, y, torch.tensor(0.1)), atol=0, rtol=0)
    frozen, before = model.posterior(), model.predict(Xnew).mean
    for tensor in (model.y, model.X, model.kernel.lengthscale_unconstrained):
        with torch.no_grad():
            model(Xnew)
            tensor.data += 0.3
            assert_close(model(Xnew), copy.deepcopy(model)(Xnew), atol=1e-4, rtol=0)
    assert torch.equal(frozen.predict(Xnew).mean, before)


@each_model
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copies_are_equal_and_apart(name, duplicate):
    X, y, Xnew = problem()
    model = MODELS[name](X, y, KERNELS[1](1.0, 1.0), 0.1)
    model.kernel.kern0.variance = PyroSample(dist.LogNormal(0.0, 1.0))
    gp.train(model, num_steps=3)
    twin, before = duplicate(model), model.predict(Xnew).mean
    assert_close(duplicate(model.posterior()).predict(Xnew).mean, before)
    assert_close(twin.predict(Xnew).mean, before)
    gp.train(twin, num_steps=3)
    assert torch.equal(model.predict(Xnew).mean, before)


@each_model
@pytest.mark.parametrize("when", [3, 9, 30])
@pytest.mark.parametrize("run", [gp.train, gp.fit])
def test_an_interrupt_leaves_a_usable_model(name, when, run, float32):
    X, y, Xnew = problem()
    model, calls = MODELS[name](X, y, k.Matern32(1), 0.1), []

    def mean(X):
        calls.append(1)
        if len(calls) == when:
            raise KeyboardInterrupt
        return 0.0

    model.mean_function = mean
    with pytest.raises((KeyboardInterrupt, RuntimeWarning)):
        run(model)
    assert model.X.dtype == model.kernel.variance.dtype == torch.float32
    assert model.predict(Xnew).mean.isfinite().all() and gp.fit(model).converged


def test_models_in_threads_do_not_meet():
    X, y, Xnew = problem()

    def job(case):
        kernel = k.Matern32(1)
        if case[1]:
            kernel.variance = PyroSample(dist.LogNormal(0.0, 1.0))
            kernel.variance = 2.0
        model = MODELS[case[0]](X, y, kernel, 0.1)
        losses = [loss for _ in range(5) for loss in gp.train(model, num_steps=3)]
        return (
            losses,
            model(Xnew)[0].detach(),
            gp.fit(model, tolerance=1.0).loss,
            model.predict(Xnew).mean,
        )

    cases, interval = (
        [(name, prior) for name in MODELS for prior in (False, True)],
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(job, cases))
    finally:
        sys.setswitchinterval(interval)
    assert_close(together, list(map(job, cases)))


@each_model
def test_bad_input_is_refused_before_any_work(name):
    X, y, Xnew = problem()
    model = MODELS[name](X, y, k.Matern32(1), 0.1)
    before, hole = model.predict(Xnew).mean, torch.arange(20) == 4
    for bad in [
        (X.masked_fill(hole, math.nan), y),
        (X, y.masked_fill(hole, math.inf)),
        (X, y[:, None]),
        (X, y[1:]),
        (np.array(["a"] * 20), y),
        (torch.rand(20, 2), y),
    ]:
        with pytest.raises(ValueError):
            model.set_data(*bad)
    for bad in ([math.nan], torch.rand(3, 2)):
        with pytest.raises(ValueError, match="Xnew"):
            model.predict(bad)
    assert torch.equal(model.predict(Xnew).mean, before)


@each_model
def test_a_prior_that_drowns_the_data_gives_no_wrong_answer(name):
    X, y, _ = problem()
    with pytest.raises(ValueError, match="lost in"):
        MODELS[name](1.7e9 + X, y, k.Linear(1) + k.Matern32(1), 0.1).predict(X)
