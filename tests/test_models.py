"""The sparse, variational and latent models."""

import copy
import math
import pickle

import gpytorch
import pyro
import pyro.contrib.gp
import pyro.distributions as dist
import pytest
import torch
from oracles import elbo, gradients, log_normal, rbf, sine, smooth, stationary
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.nn import PyroSample
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

import pyrogp as gp
from pyrogp.kernels import RBF, Matern32
from pyrogp.likelihoods import Binary, Gaussian, MultiClass, Poisson
from pyrogp.models import (
    GPLVM,
    GPRegression,
    SparseGPRegression,
    VariationalGP,
    VariationalSparseGP,
)

APPROXIMATIONS = ["VFE", "DTC", "FITC"]
KINDS = [(sparse, whiten) for sparse in (False, True) for whiten in (False, True)]


def variational(sparse, X, y, likelihood, kernel=None, library=gp, **options):
    kernel = kernel or library.kernels.RBF(1)
    if sparse:
        return library.models.VariationalSparseGP(
            X, y, kernel, X[::2].clone(), likelihood, **options
        )
    return library.models.VariationalGP(X, y, kernel, likelihood, **options)


def shake(model):
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("approx", APPROXIMATIONS)
@pytest.mark.parametrize(
    ("size", "inducing", "noise_shape", "missing"),
    [(20, 4, (), False), (20, 4, (2, 1), True), (20, 4, (20,), False), (700, 110, (), True)],
)
def test_sparse_regression_is_the_dense_formula(approx, size, inducing, noise_shape, missing):
    X, y = (3 * torch.randn(size, 2)).requires_grad_(), torch.randn(2, size)
    y[0, 3] = math.nan if missing else 0
    model = SparseGPRegression(
        X,
        y,
        Matern32(2),
        3 * torch.randn(inducing, 2),
        0.2 + torch.rand(noise_shape),
        torch.nn.Linear(2, 1),
        approx,
        0,
    ).unfix()
    cross = stationary(model.kernel, model.Xu, X)
    Q = cross.T @ torch.linalg.solve(stationary(model.kernel, model.Xu), cross)
    unexplained, expected = model.kernel.variance - Q.diagonal(), 0
    for row, noise in zip(
        y - model.mean_function(X)[:, 0], model.noise.expand(2, size), strict=True
    ):
        seen = ~row.isnan()
        covariance = Q + torch.diag(noise + unexplained * (approx == "FITC"))
        expected += log_normal(row[seen], covariance[seen][:, seen])
        expected -= (approx == "VFE") * (unexplained / noise)[seen].sum() / 2
    inputs = [X, *model.parameters()]
    for ours in (elbo(model), -model._loss()):
        assert_close(ours, expected)
        assert_close(
            gradients(ours, inputs), torch.autograd.grad(expected, inputs, retain_graph=True)
        )


@pytest.mark.parametrize("approx", APPROXIMATIONS)
@pytest.mark.parametrize("size", [30, 25_000])
def test_sparse_regression_follows_pyro(approx, size):
    X, y, Xu, results = (
        9 * torch.rand(size, 2),
        torch.randn(size),
        9 * torch.rand(min(size // 3, 100), 2),
        [],
    )
    for library in (gp, pyro.contrib.gp):
        model = library.models.SparseGPRegression(
            X, y, library.kernels.Matern52(2), Xu.clone(), approx=approx, jitter=0
        )
        value = elbo(model)
        results.append(
            (
                value,
                gradients(value, model.parameters()),
                model(X[:5], True, False),
                set(poutine.trace(model.model).get_trace().nodes),
            )
        )
    assert results[0][3] == results[1][3]
    assert_close(results[0][:3], results[1][:3], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("approx", APPROXIMATIONS)
def test_sparse_regression_becomes_exact(approx):
    X, y = torch.rand(3, 12, 2), torch.randn(2, 3, 12)
    y[1, 2, 5], Xnew = math.nan, torch.rand(4, 2)
    kernel = Matern32(2, lengthscale=0.5 + torch.rand(3, 2))
    sparse, exact = (
        SparseGPRegression(X, y, kernel, X, 0.2, approx=approx, jitter=0),
        GPRegression(X, y, kernel, 0.2),
    )
    assert_close((elbo(sparse), sparse(Xnew, True)), (elbo(exact), exact(Xnew, True)))


@pytest.mark.parametrize("approx", APPROXIMATIONS)
def test_sparse_regression_in_float32(approx, float32):
    X, y = sine(50)
    loc, _ = SparseGPRegression(X, y, RBF(1), X, 0.1, approx=approx)(X)
    assert_close(loc.double(), smooth(X, y, 0.1), atol=1e-3, rtol=0)
    assert (
        SparseGPRegression(X[::7], y[::7], RBF(1, 100.0), X[::7], 1e-6, approx=approx)(X)[1].min()
        >= 0
    )


@pytest.mark.parametrize("size", [6, 220])
@pytest.mark.parametrize(("sparse", "whiten"), KINDS)
def test_the_variational_elbo_is_the_textbooks(sparse, whiten, size):
    X, y = torch.arange(size) / 2, torch.poisson(torch.ones(2, size))
    model = shake(
        variational(
            sparse, X, y, Poisson(), Matern32(1), mean_function=torch.cos, whiten=whiten, jitter=0
        )
    )
    support, (m, S) = model.Xu if sparse else X, model._q()
    K = stationary(model.kernel, support)
    if whiten:
        m, S = m @ torch.linalg.cholesky(K).T, torch.linalg.cholesky(K) @ S
    weights = torch.linalg.solve(K, stationary(model.kernel, support, X))
    loc = m @ weights + X.cos()
    var = model.kernel.variance - (weights * ((K - S @ S.mT) @ weights)).sum(-2)
    expected = (y * loc - (loc + var / 2).exp() - (y + 1).lgamma()).sum()
    expected -= kl_divergence(
        MultivariateNormal(m, scale_tril=S), MultivariateNormal(0 * m, K)
    ).sum()
    inputs = list(model.parameters())
    for ours in (elbo(model), -model._loss()):
        assert_close(ours, expected)
        assert_close(
            gradients(ours, inputs), torch.autograd.grad(expected, inputs, retain_graph=True)
        )
    assert_close(model(X), (loc, var))


def test_a_large_variational_elbo_and_gradient_match_gpytorch():
    X, y, Xu = 20 * torch.rand(25_000, 1), torch.randn(25_000), torch.linspace(0, 20, 100)[:, None]
    model = shake(
        VariationalSparseGP(X, y, RBF(1, lengthscale=0.2), Xu, Gaussian(), whiten=True, jitter=0)
    )

    class Peer(gpytorch.models.ApproximateGP):
        def forward(self, X):
            return gpytorch.distributions.MultivariateNormal(0 * X[:, 0], kernel(X))

    kernel, belief = (
        gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()),
        gpytorch.variational.CholeskyVariationalDistribution(100),
    )
    peer, likelihood = Peer(None), gpytorch.likelihoods.GaussianLikelihood()
    strategy = peer.variational_strategy = gpytorch.variational.VariationalStrategy(
        peer, model.Xu.detach(), belief, jitter_val=0.0
    )
    strategy.variational_params_initialized.fill_(1)
    kernel.outputscale, kernel.base_kernel.lengthscale = (
        model.kernel.variance.item(),
        model.kernel.lengthscale.item(),
    )
    likelihood.noise = model.likelihood.variance.item()
    belief.variational_mean.data, belief.chol_variational_covar.data = (
        part.detach() for part in model._q()
    )
    ours, theirs = (
        elbo(model),
        len(y) * gpytorch.mlls.VariationalELBO(likelihood, peer, len(y))(peer(X), y),
    )
    assert_close(ours, theirs)
    assert_close(
        gradients(ours, [model.Xu, model.u_loc]),
        gradients(theirs, [strategy.inducing_points, belief.variational_mean]),
    )


@pytest.mark.parametrize(("sparse", "whiten"), KINDS)
def test_pyros_state_loads_and_predicts_alike(sparse, whiten):
    X, options = torch.arange(8.0), {"whiten": whiten, "latent_shape": torch.Size([3]), "jitter": 0}
    theirs = shake(
        variational(
            sparse,
            X,
            None,
            pyro.contrib.gp.likelihoods.MultiClass(3),
            library=pyro.contrib.gp,
            **options,
        )
    )
    ours = variational(sparse, X, None, MultiClass(3), **options)
    ours.load_state_dict(theirs.state_dict())
    assert_close((ours(X + 0.3, True), ours.model()), (theirs(X + 0.3, True), theirs.model()))


MAKERS = {
    **{
        approx: lambda X, y, approx=approx: SparseGPRegression(
            X, y, RBF(1), X[:2].detach(), approx=approx
        )
        for approx in APPROXIMATIONS
    },
    **{
        str(kind): lambda X, y, kind=kind: variational(kind[0], X, y, Binary(), whiten=kind[1])
        for kind in KINDS
    },
}


@pytest.mark.parametrize("name", MAKERS)
def test_differentiable_twice_and_by_transforms(name):
    X = torch.arange(4.0, requires_grad=True)
    model = shake(MAKERS[name](X, torch.tensor([0.0, 1, 1, 0])))
    model.forward, (names, values) = model._loss, zip(*model.named_parameters(), strict=True)

    def loss(*values):
        return torch.func.functional_call(model, dict(zip((*names, "X"), values, strict=True)))

    assert torch.autograd.gradcheck(loss, (*values, X))
    assert torch.autograd.gradgradcheck(loss, (*values, X))
    assert_close(torch.func.grad(loss, 0)(*values, X), gradients(loss(*values, X), values)[0])


@pytest.mark.parametrize("name", MAKERS)
def test_training_changes_no_input_and_copies_work(name, float32):
    X, y = torch.linspace(0, 5, 100), torch.arange(100) % 2
    model = MAKERS[name](X, y)
    losses = gp.train(model, num_steps=10)
    assert losses[-1] < losses[0] and torch.equal(X, torch.linspace(0, 5, 100))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(X), model(X))


@pytest.mark.parametrize("loss", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize(("sparse", "whiten"), KINDS)
def test_svi_estimates_the_same_elbo(sparse, whiten, loss):
    model = shake(
        variational(
            sparse, 1.5 * torch.arange(5.0), torch.tensor([0, 1, 1, 0, 1]), Binary(), whiten=whiten
        )
    )
    estimator = loss(num_particles=2000, vectorize_particles=True, max_plate_nesting=0)
    svi = SVI(model.model, model.guide, pyro.optim.Adam({}), estimator)
    expected = model._loss().item()
    assert svi.step() == pytest.approx(expected, abs=0.1)
    assert model._loss() < expected


@pytest.mark.parametrize(("sparse", "whiten"), KINDS)
def test_nuts_on_the_latent_values_finds_the_posterior(sparse, whiten):
    X, y = torch.tensor([0.0, 2.5]), torch.tensor([1.0, -1.0])
    model = variational(sparse, X, y, Gaussian(0.5), whiten=whiten).fix()
    mcmc = MCMC(NUTS(model.model), 400, 100, disable_progbar=True)
    mcmc.run()
    ours = model.posterior(mcmc.get_samples())(X)
    exact = SparseGPRegression(X, y, RBF(1), X[::2] if sparse else X, 0.5)(X)
    assert_close((ours.mean, ours.variance), exact, atol=0.12, rtol=0)


def test_priors_on_every_part_under_svi_and_nuts():
    model = variational(True, *sine(6), Gaussian(), whiten=True, num_data=60)
    model.kernel.lengthscale, model.likelihood.variance = (
        PyroSample(dist.LogNormal(0.0, 1.0)) for _ in range(2)
    )
    model.Xu = PyroSample(dist.Normal(model.Xu.detach(), 0.1))
    model.likelihood.autoguide("variance", dist.Normal)
    trace = poutine.trace(model.model).get_trace()
    assert (
        trace.nodes["likelihood.variance"]["scale"] == 1
        and trace.nodes["likelihood.y"]["scale"] == 10
    )
    assert all(map(math.isfinite, gp.train(model, num_steps=5)))
    mcmc = MCMC(NUTS(model.model, max_tree_depth=2), 3, 2, disable_progbar=True)
    mcmc.run()
    assert set(mcmc.get_samples()) == {"u", "Xu", "kernel.lengthscale", "likelihood.variance"}
    assert model.posterior(mcmc.get_samples()).predict(model.X).mean.isfinite().all()


@pytest.mark.parametrize("sparse", [False, True])
def test_an_epoch_of_minibatches_averages_to_the_full_loss(sparse):
    model = shake(
        variational(sparse, *sine(12), Gaussian(), mean_function=torch.cos, whiten=True)
    ).fix()
    assert sum(gp.train(model, batch_size=4, num_steps=3)) / 3 == pytest.approx(-elbo(model).item())


def test_new_data_weigh_what_they_are():
    (X, y), Xu = sine(120), torch.arange(3.0)
    model, fresh = (VariationalSparseGP(X[:n], y[:n], RBF(1), Xu, Gaussian()) for n in (40, 120))
    model.set_data(X, y)
    assert_close(elbo(model), elbo(fresh))
    model.set_data(X[:30], y[:30])
    assert poutine.trace(model.model).get_trace().nodes["likelihood.y"]["scale"] == 4
    with pytest.raises(ValueError, match="num_data"):
        gp.fit(model)
    model.num_data = 30
    assert gp.fit(model).converged


def test_missing_targets_add_no_term():
    (X, y), Xu = sine(9), torch.arange(3.0)
    gaps = y.masked_fill(X > 3, math.nan)
    for likelihood in (Gaussian(), pyro.contrib.gp.likelihoods.Gaussian()):
        pair = (
            VariationalSparseGP(X, gaps, RBF(1), Xu, likelihood),
            VariationalSparseGP(X[X <= 3], y[X <= 3], RBF(1), Xu, likelihood),
        )
        assert_close(*map(elbo, pair))


def test_a_likelihood_written_for_pyro():
    class Laplace(gp.likelihoods.Likelihood):
        def forward(self, f_loc, f_var, y=None):
            noise = dist.Laplace(f_loc + f_var.sqrt() * torch.randn_like(f_loc), 0.2)
            return pyro.sample(
                self._pyro_get_fullname("y"), noise if y is None else noise.to_event(), obs=y
            )

    X, y = sine(20)
    model = variational(True, X, y, Laplace())
    assert gp.fit(model).converged
    assert_close(model.predict(X).mean, y, atol=0.15, rtol=0)


def test_a_deep_kernel_on_images():
    images = torch.randn(40, 1, 4, 4)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    kernel = (
        gp.kernels.Warping(RBF(2), network)
        + gp.kernels.Constant(2)
        + gp.kernels.WhiteNoise(2, 0.01)
    )
    labels = (images.sum((1, 2, 3)) > 0).long()
    model = VariationalSparseGP(images, labels, kernel, images[:6], MultiClass(2), whiten=True)
    gp.train(model, num_steps=200, batch_size=20)
    assert (model.predict(images).mode == labels).double().mean() > 0.9


@pytest.mark.parametrize("sparse", [False, True])
def test_gplvm_follows_pyro_and_leaves_its_start_alone(sparse):
    X, y, losses = torch.randn(8, 2), torch.randn(3, 8), []
    for library, start in [(gp, X), (pyro.contrib.gp, X.clone())]:
        arguments = start, y, library.kernels.RBF(2)
        if sparse:
            base = library.models.SparseGPRegression(
                *arguments, torch.eye(2), approx="DTC", jitter=0
            )
        else:
            base = library.models.GPRegression(*arguments, jitter=0)
        before, model = X.clone(), library.models.GPLVM(base)
        pyro.set_rng_seed(0)
        losses.append(library.util.train(model, num_steps=10))
        assert torch.equal(X, before) and model(Xnew=X)[0].shape == (3, 8)
    assert_close(*losses)


def test_gplvm_on_a_variational_model_and_a_prior_on_the_inputs():
    X, y = torch.randn(8, 2), torch.randn(3, 8)
    by_hand = SparseGPRegression(torch.nn.Parameter(X.clone()), y, RBF(2), X[:3])
    by_hand.X = PyroSample(dist.Normal(X, 0.1).to_event())
    by_hand.autoguide("X", dist.Normal)
    for model in (by_hand, GPLVM(VariationalSparseGP(X, y, RBF(2), X[:3], Gaussian()))):
        losses = gp.train(model, num_steps=100)
        assert sum(losses[-10:]) < sum(losses[:10])
        assert_close(copy.deepcopy(model).predict(X).mean, model.predict(X).mean)


@pytest.mark.parametrize("name", ["VFE", "(True, False)", "(False, True)"])
@torch.no_grad()
def test_no_parameter_can_change_unseen(name):
    X = torch.arange(6.0)
    model = shake(MAKERS[name](X, X % 2))
    for parameter in model.parameters():
        model(X)
        parameter.data += 0.1
        assert_close(model(X), copy.deepcopy(model)(X), rtol=0, atol=0)


def test_the_sparse_site_can_be_sampled():
    X, y = sine(3)
    model = SparseGPRegression(X, y, RBF(1, lengthscale=3.0), X, 0.5)
    draws = poutine.trace(model.model).get_trace().nodes["y"]["fn"].sample((50_000,))
    assert_close(draws.T.cov(), rbf(X, lengthscale=3) + 0.5 * torch.eye(3), atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: SparseGPRegression(X, X, RBF(1), X, approx="SoR"), "approx is 'SoR'"),
        (lambda X: SparseGPRegression(X, X, RBF(1), torch.ones(2, 2)), "Xu has shape"),
        (lambda X: SparseGPRegression(X, X, RBF(1), X[:0]), "Xu is empty"),
        (lambda X: VariationalGP(X, X - 1, RBF(1), Binary()), "y holds -1.*0 or 1"),
        (lambda X: VariationalGP(X, X / 2, RBF(1), Poisson()), "y holds 0.5.*counts"),
        (lambda X: VariationalGP(X, X, RBF(1), MultiClass(2)), "y holds 2.*0 to 1"),
        (lambda X: VariationalGP(X, X, RBF(1), MultiClass(3), latent_shape=()), "needs 3 latent"),
        (lambda X: VariationalGP(X, X, RBF(1), Gaussian(), latent_shape=(2,)), "latent_shape is"),
        (lambda X: VariationalGP(X, X, RBF(1), Gaussian), "likelihood is <class"),
        (lambda X: VariationalGP(X, X, RBF(1), Gaussian()).set_data(X[:2], X[:2]), "X has 2 rows"),
        (
            lambda X: VariationalGP(X.repeat(10**5), None, RBF(1), Gaussian()),
            "use VariationalSparseGP",
        ),
        (lambda X: GPRegression(X, X, gp.kernels.Separate(RBF(1), RBF(1))), "kernel has 2 parts"),
        (lambda X: gp.train(GPRegression(X, X, RBF(1)), batch_size=2), "cannot draw minibatches"),
        (lambda X: GPLVM(GPRegression(X, X, RBF(1))), "a column for each latent"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.arange(3.0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", MAKERS)
def test_pyros_tracing_tools(name):
    X = torch.arange(6.0)
    model = MAKERS[name](X, X % 2)
    model.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    mcmc = MCMC(
        NUTS(model.model, jit_compile=True, ignore_jit_warnings=True, max_tree_depth=2),
        3,
        2,
        disable_progbar=True,
    )
    mcmc.run()
    assert mcmc.get_samples()["kernel.lengthscale"].isfinite().all()

    expected = gp.train(copy.deepcopy(model), num_steps=4)
    compiled = pyro.infer.JitTraceMeanField_ELBO(ignore_jit_warnings=True)
    assert gp.train(model, loss_fn=compiled, num_steps=4) == pytest.approx(expected)
    assert (
        "kernel.lengthscale" in pyro.infer.inspect.get_model_relations(model.model)["sample_sample"]
    )


def test_a_deep_gp():
    X, y = sine(20)

    class Deep(gp.Parameterized):
        def __init__(self):
            super().__init__()
            self.first = VariationalSparseGP(
                X, None, RBF(1), X[::4], None, lambda X: X, whiten=True
            )
            self.second = VariationalSparseGP(X, y, RBF(1), X[::4], Gaussian(), whiten=True)

        @pyro.nn.pyro_method
        def model(self):
            loc, var = self.first.model()
            self.second.set_data(dist.Normal(loc, var.sqrt()).rsample(), y)
            self.second.model()

        @pyro.nn.pyro_method
        def guide(self):
            self.first.guide(), self.second.guide()

    deep = Deep()
    losses = gp.train(deep, num_steps=100)
    assert sum(losses[-10:]) < sum(losses[:10]) and deep.first.u_loc.any()
