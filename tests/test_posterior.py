import math

import pyro.distributions as dist
import pytest
import torch
from oracles import sine
from pyro.nn import PyroSample
from torch.testing import assert_close

import pyrogp as gp
from pyrogp import kernels, likelihoods
from pyrogp.kernels import RBF, Matern32
from pyrogp.models import GPRegression, SparseGPRegression, VariationalGP, VariationalSparseGP

XU = torch.linspace(0, 5, 6, dtype=torch.float64)


def regression(kind, X, y, noise=0.1, kernel=None):
    kernel = kernel or Matern32(1)
    if kind == "exact":
        return GPRegression(X, y, kernel, noise, torch.cos)
    return SparseGPRegression(X, y, kernel, XU, noise, torch.cos, kind)


def moments(prediction):
    return prediction.mean, prediction.variance


def data(*outputs):
    return 5 * torch.rand(12), torch.randn(*outputs, 12)


KINDS = ["exact", "VFE", "FITC"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_gaussian_prediction_is_the_models_call(kind):
    model, Xnew, y = regression(kind, *data(2)), torch.rand(4), torch.randn(2, 4)
    prediction, (loc, var) = model.predict(Xnew), model(Xnew, noiseless=False)
    normal = dist.Normal(loc, var.sqrt())
    assert_close(moments(model.posterior()(Xnew)), model(Xnew))
    assert_close((prediction.log_prob(y), prediction.cdf(y)), (normal.log_prob(y), normal.cdf(y)))
    assert_close(
        prediction.interval(0.9), tuple(normal.icdf(torch.tensor(p)) for p in (0.05, 0.95))
    )


def test_a_posterior_is_frozen():
    X, y = data()
    model = VariationalSparseGP(
        X, y, RBF(1), XU, likelihoods.Gaussian(), torch.nn.Linear(1, 1), whiten=True
    )
    model.mean_function = torch.nn.Sequential(torch.nn.Unflatten(0, (-1, 1)), model.mean_function)
    posterior = model.posterior()
    before = moments(posterior.predict(XU)), moments(posterior.leave_one_out())
    gp.train(model, num_steps=5)
    X += 1
    y += 1
    assert_close(
        (moments(posterior.predict(XU)), moments(posterior.leave_one_out())), before, rtol=0, atol=0
    )


def test_gradients_reach_the_inputs():
    posterior = regression("exact", *data(), kernel=RBF(1)).posterior()
    functions, X = posterior.sample_functions(2), torch.rand(3, requires_grad=True)

    def values(X):
        prediction = posterior.predict(X)
        return (
            *moments(prediction),
            prediction.quantile(0.9),
            prediction.log_prob(0.3),
            functions(X),
        )

    assert torch.autograd.gradcheck(values, X)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_are_joint(kind):
    X, y = data(2)
    y[0, :4] = math.nan
    model, Xnew = regression(kind, X, y), torch.tensor([1.0, 1.2, 6.0])
    loc, cov = model(Xnew, full_cov=True, noiseless=False)
    samples = model.predict(Xnew).sample((40_000,))
    assert_close(samples.mean(0), loc, atol=0.03, rtol=0)
    assert_close(torch.stack([part.T.cov() for part in samples.unbind(1)]), cov, atol=0.03, rtol=0)


PATHWISE = {
    **{
        name: lambda name=name: getattr(kernels, name)(1, 2.0, 0.8)
        for name in ("RBF", "Exponential", "Matern32", "Matern52", "RationalQuadratic", "Periodic")
    },
    "sum": lambda: kernels.Cosine(1) + kernels.Linear(1, 0.2) + kernels.Constant(1) + 0.5 * RBF(1),
    "warped": lambda: kernels.VerticalScaling(
        kernels.Warping(RBF(1), torch.sqrt), lambda x: 1 + x / 5
    ),
    "no features": lambda: kernels.Brownian(1) + kernels.Polynomial(1, 0.01, degree=2),
}


@pytest.mark.parametrize("kind", ["exact", "VFE"])
@pytest.mark.parametrize("name", PATHWISE)
def test_sampled_functions_have_the_posteriors_moments(name, kind):
    model, Xnew = (
        regression(kind, *data(), kernel=PATHWISE[name]()),
        torch.tensor([0.7, 2.0, 2.1, 7.0]),
    )
    functions, (loc, cov) = model.posterior().sample_functions(3000), model(Xnew, full_cov=True)
    samples, scale = torch.cat([functions(Xnew[:2]), functions(Xnew[2:])], 1), cov.diagonal().sqrt()
    assert ((samples.mean(0) - loc) / scale).abs().max() < 0.1
    assert ((samples.T.cov() - cov) / scale / scale[:, None]).abs().max() < 0.2
    assert_close(functions(Xnew.flip(0)).flip(1), samples, atol=1e-3, rtol=0)


def test_many_points_are_sampled_as_one_function():
    sample = (
        regression("exact", *data(), kernel=RBF(1))
        .posterior()(torch.linspace(0, 9, 20_000))
        .sample()
    )
    assert sample.diff().abs().max() < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_iter_sample_draws_one_function(dtype):
    X, y = (part.to(dtype) for part in sine(20))
    sample = GPRegression(X, y, RBF(1), 0.01).iter_sample()
    values = torch.cat([sample([x]) for x in [9.0, *torch.linspace(5, 10, 60).tolist(), 9.0]])
    assert abs(values[0] - values[-1]) < 0.01
    assert (
        GPRegression(X, y, RBF(1)).iter_sample(noiseless=False)(torch.full((500,), 9.0)).std() > 0.8
    )


@pytest.mark.parametrize("kind", ["exact", "VFE", "variational"])
def test_parts_add_up(kind):
    (X, y), kernel = data(), RBF(1).named("slow") + (RBF(1, 1, 0.3) + 0.5) + RBF(1, 1, 2.0)
    model = (
        VariationalGP(X, y, kernel, likelihoods.Gaussian(), torch.cos)
        if kind == "variational"
        else regression(kind, X, y, kernel=kernel)
    )
    gp.train(model, num_steps=3)
    parts = model.posterior().parts()
    assert list(parts) == ["slow", "RBF", "Constant", "RBF_2", "mean"]
    assert_close(sum(part(XU).mean for part in parts.values()), model(XU)[0])
    if kind == "exact":
        own, C = kernel.kern1(XU, X), kernel(X) + model.noise * torch.eye(12)
        assert_close(
            parts["RBF_2"](XU).variance, (kernel.kern1(XU) - own @ C.inverse() @ own.T).diagonal()
        )


@pytest.mark.parametrize("missing", [None, (slice(None), 9), (0, 2)])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_updates_and_leaving_out_equal_refits(kind, known, missing):
    (X, y), noise = data(2), 0.1 + torch.rand(12) if known else torch.full((12,), 0.1)
    if missing:
        y[missing] = math.nan

    def posterior(rows):
        return regression(kind, X[rows], y[:, rows], noise[rows] if known else 0.1).posterior()

    updated = posterior(slice(8))
    for rows in (slice(8, 11), slice(11, 12)):
        updated = updated.update(X[rows], y[:, rows], noise[rows] if known else None)
    assert_close(moments(updated(XU + 0.2)), moments(posterior(slice(12))(XU + 0.2)))
    refits = [
        moments(posterior(torch.arange(12) != i).predict(X[[i]], noise[i])) for i in range(12)
    ]
    assert_close(
        moments(updated.leave_one_out()), tuple(map(torch.hstack, zip(*refits, strict=True)))
    )


def test_leaving_out_a_label_is_close_to_a_refit():
    X, y = 5 * torch.rand(25), torch.bernoulli(torch.full((25,), 0.5))

    def fitted(rows):
        model = VariationalGP(X[rows], y[rows], RBF(1, 3.0).fix(), likelihoods.Binary())
        gp.fit(model)
        return model

    refits = torch.cat([fitted(torch.arange(25) != i).predict(X[[i]]).probs for i in range(25)])
    assert_close(fitted(slice(25)).posterior().leave_one_out().probs, refits, atol=0.02, rtol=0)


def test_a_mixture_over_draws():
    X, y = data()
    model, scales = GPRegression(X, y, RBF(1), 0.1), torch.tensor([0.2, 3.0])
    model.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    ours = model.posterior({"kernel.lengthscale": scales}).predict(XU)
    each = [GPRegression(X, y, RBF(1, 1, scale), 0.1)(XU, noiseless=False) for scale in scales]
    loc, var = (torch.stack(parts, 1) for parts in zip(*each, strict=True))
    mixture = dist.MixtureSameFamily(
        dist.Categorical(torch.ones(6, 2)), dist.Normal(loc, var.sqrt())
    )
    assert_close((*moments(ours), ours.log_prob(XU)), (*moments(mixture), mixture.log_prob(XU)))
    assert_close(mixture.cdf(ours.quantile(0.1)), torch.full((6,), 0.1))
    assert_close(ours.sample((20_000,)).var(0), mixture.variance, rtol=0.1, atol=0)


@pytest.mark.parametrize(
    "name", ["StudentT", "Heteroscedastic", "Poisson", "NegativeBinomial", "Binary"]
)
def test_summaries_agree_with_samples(name):
    model = VariationalGP(
        XU, torch.tensor([0, 1, 1, 0, 1, 1]), RBF(1, 0.5), getattr(likelihoods, name)(), whiten=True
    )
    model.f_loc.data.normal_()
    prediction = model.predict(XU + 0.3)
    samples = prediction.sample((100_000,))
    assert_close(samples.mean(0), prediction.mean, atol=0.03, rtol=0.02)
    quantile = prediction.quantile(0.8)
    assert ((samples <= quantile).double().mean(0) > 0.79).all()
    assert ((samples < quantile).double().mean(0) < 0.81).all()


def test_class_probabilities_are_deterministic():
    model = VariationalGP(XU, torch.arange(6) % 3, RBF(1), likelihoods.MultiClass(3))
    model.f_loc.data.normal_()
    first, second = (model.predict(torch.linspace(0, 5, 400)) for _ in range(2))
    assert torch.equal(first.probs, second.probs) and first.probs.shape == (400, 3)
    assert_close(first.log_prob(first.mode).exp(), first.probs.amax(1))
    assert_close(
        torch.nn.functional.one_hot(first.sample(2000)).double().mean(0),
        first.probs,
        atol=0.06,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(XU).log_prob(XU[:, None]), "points along its last axis"),
        (lambda m: m.predict(XU).interval(95), "level is 95"),
        (lambda m: m.predict(XU, noise=-1), "noise holds a negative"),
        (lambda m: m.posterior().update(XU, XU[:3]), "ynew has shape"),
        (lambda m: m.posterior({"lengthscale": XU}), "has none of them"),
        (lambda m: m.posterior({"a": XU, "b": XU[:2]}), "same number of draws"),
        (lambda m: m.posterior().parts()["mean"].leave_one_out(), "needs a whole posterior"),
        (
            lambda m: (
                VariationalGP(XU, XU, RBF(1), likelihoods.Poisson()).posterior().update(XU, XU)
            ),
            "Only a regression",
        ),
        (
            lambda m: (
                VariationalGP(XU, 0 * XU, RBF(1), likelihoods.MultiClass(3)).predict(XU).interval()
            ),
            "no order",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(regression("exact", *data()))


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"kernel.variance": [1.0], "noize": [1.0]}, "noize"),
        ({"noise": [-1.0]}, "A draw of 'noise' is -1"),
        ({"noise": torch.ones(2, 5)}, "all chains along the first axis"),
    ],
)
def test_bad_draws_are_named(draws, message):
    model = regression("exact", *data())
    model.noise, model.kernel.variance = (PyroSample(dist.LogNormal(0.0, 1.0)) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        model.posterior(draws)


def test_a_prediction_keeps_its_own_inputs():
    Xnew = XU.clone()
    prediction = regression("exact", *data()).posterior().update(XU[:0], XU[:0])(Xnew)
    Xnew += 1
    assert_close(prediction.sample(5000).mean(0), prediction.mean, atol=0.05, rtol=0)
