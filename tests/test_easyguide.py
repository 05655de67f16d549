"""EasyGuide, against Pyro's own and against densities that must be normalized."""

import copy
import math
import pickle

import pyro
import pyro.contrib.easyguide
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import init_to_mean, init_to_median
from pyro.nn import PyroModule
from torch.testing import assert_close

import pyrogp as gp
from pyrogp.easyguide import EasyGuide, easy_guide


def standard_guide(model, match=".*", scale=1.0):
    @easy_guide(model)
    def guide(self, *args):
        group = self.group(match)
        fn = dist.Normal(torch.zeros(group.event_shape), scale).to_event(1)
        _, values = group.sample("aux", fn)
        return values

    return guide


def map_guide(model, *names):
    return easy_guide(model)(lambda self, *args: [self.map_estimate(name) for name in names])


def panel(batch, rows):
    drift = pyro.sample("drift", dist.LogNormal(0.0, 0.5))
    with pyro.plate("series", 10, subsample=rows, dim=-2):
        level = pyro.sample("level", dist.Normal(0.0, drift))
        with pyro.plate("steps", 3, dim=-1):
            rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
            pyro.sample("obs", dist.Normal(level, rate), obs=batch)


def panel_body(self, batch, rows):
    self.map_estimate("drift")
    group = self.group("level|rate")
    with self.plate("series", 10, subsample=rows, dim=-2):
        self.plate("steps", 3, dim=-1)
        loc = pyro.param("loc", torch.linspace(0, 1, 40).reshape(10, 1, 4), event_dim=1)
        return group.sample("aux", dist.Normal(loc, 0.3).to_event(1))


@easy_guide(panel)
def decorated(self, batch, rows):
    return panel_body(self, batch, rows)


class Subclassed(EasyGuide):
    guide = panel_body


def minibatches():
    shuffled = torch.tensor([3, 1, 4, 0, 5, 9, 2])
    return [(torch.ones(len(rows), 3), rows) for rows in shuffled.split(4)]


@pytest.mark.parametrize("particles", [{}, {"num_particles": 5, "vectorize_particles": True}])
def test_svi_follows_pyros_easyguide(particles):
    losses = []
    for decorator in (easy_guide, pyro.contrib.easyguide.easy_guide):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        guide = decorator(panel)(panel_body)
        guide.init = init_to_median
        svi = SVI(panel, guide, pyro.optim.Adam({}), Trace_ELBO(max_plate_nesting=2, **particles))
        losses.append([svi.step(*batch) for batch in 3 * minibatches()])
    assert_close(*losses)


def test_every_estimator_sees_the_jacobian():
    guide, batch = Subclassed(panel), minibatches()[0]
    guide(*batch)
    losses = []
    for loss in (Trace_ELBO().loss, TraceMeanField_ELBO().loss, gp.elbo.negative_elbo):
        pyro.set_rng_seed(0)
        losses.append(torch.as_tensor(loss(panel, guide, *batch)).item())
    assert losses == pytest.approx([losses[0]] * 3)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive(parallel):
    guide = Subclassed(panel)
    draws = Predictive(panel, guide=guide, num_samples=6, parallel=parallel)(*minibatches()[1])
    assert draws["rate"].shape == (6, 3, 3) and draws["rate"].unique().numel() == 54


SUPPORTS = {
    "mixture": (
        lambda: dist.MixtureSameFamily(
            dist.Categorical(torch.ones(2)), dist.Gamma(torch.tensor([3.0, 5.0]), 2.0)
        ),
        1,
    ),
    "positive": (lambda: dist.Gamma(3.0, 2.0), 1),
    "interval": (lambda: dist.Uniform(torch.tensor([-1.0, 2.0]), 3.0).to_event(1), 2),
    "simplex": (lambda: dist.Dirichlet(torch.full((2, 3), 3.0)).to_event(1), 4),
    "correlation factor": (lambda: dist.LKJCholesky(3, 2.0), 3),
    "correlation": (
        lambda: dist.TransformedDistribution(
            dist.LKJCholesky(3, 2.0), dist.transforms.CorrMatrixCholeskyTransform().inv
        ),
        3,
    ),
    "covariance": (lambda: dist.Wishart(torch.tensor(5.0), torch.eye(2) / 4), 3),
    "sphere": (lambda: dist.ProjectedNormal(torch.tensor([0.0, 0.0, 3.0])), 2),
    "ordered": (
        lambda: dist.TransformedDistribution(
            dist.Normal(torch.zeros(2), 1).to_event(1), dist.transforms.OrderedTransform()
        ),
        2,
    ),
}


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("name", SUPPORTS)
def test_importance_weights_average_to_one_on_every_support(name):
    """E_q[p/q] = 1 only if the guide's density, Jacobian included, is normalized on the support."""
    prior, size = SUPPORTS[name]

    def model():
        pyro.sample("z", prior())

    guide = standard_guide(model, scale=1.1)
    many = pyro.plate("draws", 200_000)
    with pyro.validation_enabled(False):
        q = poutine.trace(many(guide)).get_trace()
        p = poutine.trace(poutine.replay(many(model), q)).get_trace()
        q.compute_log_prob()
        p.compute_log_prob()
    weights = p.nodes["z"]["log_prob"] - q.nodes["z"]["log_prob"] - q.nodes["aux"]["log_prob"]
    assert guide.group().event_shape == (size,)
    assert weights.exp().mean().item() == pytest.approx(1, abs=0.04)
    assert prior().support.check(map_guide(model, "z")()[0]).all()


def nested():
    a = pyro.sample("a", dist.LogNormal(0.0, 0.1))
    with pyro.plate("data", 2):
        b = pyro.sample("b", dist.Uniform(0.0, a))
        pyro.sample("y", dist.Normal(b, 0.1), obs=torch.tensor([0.3, 1.5]))


def test_a_support_follows_an_earlier_site():
    @easy_guide(nested)
    def guide(self):
        u = torch.tensor([math.log(8), 0, 0])
        return self.group().sample("aux", dist.Delta(u, event_dim=1))

    site = poutine.trace(guide).get_trace().nodes["b"]
    assert_close(site["value"], torch.full((2,), 4.0))
    assert_close(site["fn"].log_density, torch.full((2,), -math.log(8 / 4)))

    estimates = map_guide(nested, "a", "b")
    gp.train(estimates, lbfgs, num_steps=10)
    a, b = estimates()
    assert b[0].item() == pytest.approx(0.3, abs=1e-3) and 1.15 < b[1] <= a
    with pytest.raises(ValueError, match="must sample 'a' first"):
        map_guide(nested, "b", "a")()


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe")


def test_a_support_follows_the_arguments_and_the_minibatch():
    def model(high):
        with pyro.plate("data", len(high)):
            pyro.sample("z", dist.Uniform(high - 1, high))

    guide = standard_guide(model)
    for high in (torch.ones(3), torch.tensor([5.0, 9.0])):
        z = guide(high)["z"]
        assert ((high - 1 < z) & (z < high)).all()


def local(rows):
    with pyro.plate("data", 6, subsample=rows):
        pyro.sample("z", dist.Normal(rows.double(), 1.0))


@pytest.mark.parametrize("size", [2, 6])
@pytest.mark.parametrize("declared", [False, True])
def test_estimates_belong_to_the_rows_that_were_passed(declared, size):
    @easy_guide(local)
    def guide(self, rows):
        if declared:
            self.plate("data", 6, subsample=rows)
        return self.map_estimate("z")

    batches = [(rows,) for _ in range(5) for rows in torch.randperm(6).split(size)]
    gp.train(guide, lambda p: torch.optim.SGD(p, lr=size / 6), num_steps=15, batches=batches)
    assert_close(guide.z, torch.arange(6.0))
    assert_close(guide(torch.tensor([4, 1])), torch.tensor([4.0, 1.0]))


def test_a_group_enters_its_plates_and_knows_their_shape():
    guide = standard_guide(local)
    assert guide(torch.arange(5))["z"].unique().numel() == 5

    @easy_guide(panel)
    def batch_shape(self, *args):
        panel_body(self, *args)
        return self.group("rate").batch_shape

    assert [batch_shape(*batch) for batch in minibatches()] == [(4, 3), (3, 3)]


def test_an_exception_leaves_no_plate_behind_and_infer_is_untouched():
    infer = {}

    @easy_guide(local)
    def guide(self, rows):
        with self.plate("data", 6, subsample=rows) as found:
            self.group().sample("aux", dist.Normal(torch.zeros(1), 1).to_event(1), infer)
            return found.tolist(), 1 / int(rows[0])

    with pytest.raises(ZeroDivisionError):
        guide(torch.tensor([0, 1]))
    assert guide(torch.tensor([4, 5]))[0] == [4, 5] and infer == {}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda guide: pickle.loads(pickle.dumps(guide))])
@pytest.mark.parametrize("guide", [decorated, Subclassed(panel)])
def test_copies_and_pickles_draw_the_same(guide, clone):
    gp.train(guide, num_steps=3, batches=minibatches())
    draws = []
    for each in (guide, clone(guide)):
        pyro.set_rng_seed(0)
        draws.append((each(*minibatches()[0]), each.drift))
    assert_close(*draws)


@pytest.mark.parametrize("name", ["kernel.lengthscale", "type", "init", "model"])
def test_any_site_name(name):
    guide = map_guide(lambda: pyro.sample(name, dist.Normal(2.0, 1.0)), name)
    gp.train(guide, lbfgs, num_steps=1)
    assert guide()[0].item() == pytest.approx(2)


@pytest.mark.parametrize("kind", ["attribute", "pyro.module", "PyroModule"])
def test_two_guides_of_one_name_train_their_own_networks(kind):
    def build(target):
        network = (PyroModule[torch.nn.Linear] if kind == "PyroModule" else torch.nn.Linear)(1, 1)

        @easy_guide(lambda: pyro.sample("z", dist.Normal(target, 1.0)))
        def guide(self):
            encoder = pyro.module("encoder", network) if kind == "pyro.module" else self.encoder
            return self.group().sample("aux", dist.Delta(encoder(torch.ones(1)), event_dim=1))[0]

        if kind != "pyro.module":
            guide.encoder = network
        return guide

    for target in (1.0, -3.0):
        guide = build(target)
        gp.train(guide, pyro.optim.SGD({"lr": 0.5}), num_steps=2)
        assert guide().item() == pytest.approx(target)


def test_a_guide_for_a_gp_model():
    model = gp.models.GPRegression([0.0, 1.0], [0.0, 1.0], gp.kernels.RBF(1))
    model.kernel.lengthscale = pyro.nn.PyroSample(dist.LogNormal(0.0, 1.0))
    guide = map_guide(model.model, "kernel.lengthscale")
    guide.init = init_to_mean
    assert guide()[0].item() == pytest.approx(math.exp(0.5))
    losses = gp.train(guide, num_steps=20)
    assert losses[-1] < losses[0] and model.noise != 1


def left_plate():
    with pyro.plate("shared", 2, dim=-1):
        pyro.sample("x", dist.Normal(0.0, 1.0))
        with pyro.plate("own", 3, dim=-2):
            pyro.sample("y", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: standard_guide(left_plate)(), "Group expects all per-site plates"),
        (
            lambda: standard_guide(nested, "c")(),
            "matched no model sites. Its latent sites are: a, b",
        ),
        (lambda: map_guide(nested, "y")(), "no latent site 'y'"),
        (lambda: standard_guide(nested).group(), "has not seen its model"),
        (lambda: standard_guide(panel)(*minibatches()[0]), "'series' is subsampled"),
        (
            lambda: standard_guide(lambda: pyro.sample("k", dist.Poisson(1.0)))(),
            "site 'k' has support",
        ),
        (
            lambda: easy_guide(nested)(lambda s: s.group().sample("u", dist.Normal(0, 1)))(),
            "event_shape",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
