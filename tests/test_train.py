import copy
import math
from functools import partial
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import elbo, sine
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta
from pyro.nn import PyroSample
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyrogp as gp
from pyrogp.easyguide import easy_guide
from pyrogp.elbo import negative_elbo


def regression(**options):
    X, y = sine(20)
    return gp.models.GPRegression(X, y + 0.1 * (7 * X).cos(), gp.kernels.RBF(1), **options)


def normal_model(*batch):
    pyro.sample("z", dist.Normal(2.0, 1.0))


def lazy_guide(model=normal_model):
    return easy_guide(model)(lambda self, *batch: self.map_estimate("z"))


def test_the_default_is_torchs_adam_on_pyros_elbo():
    ours = regression(mean_function=lambda X: (X[:, None, None] * weights).sum((1, 2)))
    table = torch.zeros(2, 5)
    weights = ours.weights = torch.nn.Parameter(table[:, :3].T)  # neither contiguous nor dense
    start = copy.deepcopy(ours.state_dict())
    losses, found = gp.train(ours, num_steps=20), copy.deepcopy(ours.state_dict())
    ours.load_state_dict(start)
    optimizer = torch.optim.Adam(ours.parameters(), lr=0.01)
    expected = gp.train(ours, optimizer, TraceMeanField_ELBO(), None, 20)
    assert not table[:, 3:].any()
    assert all(type(loss) is float for loss in losses) and len(losses) == 20
    assert_close((losses, found), (expected, ours.state_dict()))


def test_a_subclass_and_a_mean_function_keep_their_sites():
    class Tempered(gp.models.GPRegression):
        def model(self):
            return pyro.poutine.scale(super().model, scale=0.5)()

    def mean(X):
        pyro.factor("penalty", torch.tensor(-5.0))
        return 0.0

    for model in (Tempered(*sine(5), gp.kernels.RBF(1)), regression(mean_function=mean)):
        assert gp.train(model.fix(), num_steps=3) == pytest.approx([-elbo(model).item()] * 3)


def test_lbfgs_reaches_a_stationary_point():
    model = regression()
    gp.train(
        model, torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe"), num_steps=4
    )
    assert all(g.abs() < 1e-3 for g in torch.autograd.grad(elbo(model), list(model.parameters())))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: None,
        lambda: pyro.optim.Adam({"lr": 0.05}),
        lambda: partial(torch.optim.SGD, lr=0.1),
        lambda: torch.optim.LBFGS,
        lambda: torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1),
    ],
)
def test_parameters_made_on_the_first_call_are_trained(optimizer):
    for guide in (lazy_guide(), AutoDelta(normal_model)):
        gp.train(guide, optimizer(), num_steps=500)
        assert pyro.poutine.trace(guide).get_trace().nodes["z"]["value"].item() == pytest.approx(
            2, abs=0.01
        )


def test_parameters_left_out_of_an_optimizer_stay():
    model = regression()
    gp.train(model, torch.optim.Adam(model.kernel.parameters()), num_steps=3)
    assert model.noise == 1 and model.kernel.variance != 1


def test_retain_graph():
    model = regression()
    shared = model.noise_unconstrained.exp().exp()

    def loss_fn(model, guide):
        return Trace_ELBO().differentiable_loss(model, guide) + shared

    assert len(gp.train(model, None, loss_fn, True, 3)) == 3
    with pytest.raises(RuntimeError, match="second time"):
        gp.train(model, None, loss_fn, None, 3)


@pytest.mark.parametrize(
    "kind", [list, iter, lambda items: DataLoader(TensorDataset(torch.tensor(items)))]
)
def test_batches_repeat(kind):
    seen = []

    def model(number):
        seen.append(int(number))

    pair = SimpleNamespace(model=model, guide=lambda number: None)
    gp.train(pair, num_steps=7, batches=kind([(0,), (1,), (2,)]))
    assert seen == [0, 1, 2, 0, 1, 2, 0]


def interrupt(loss):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda loss: loss * math.nan, "The loss is nan"),
        (lambda loss: loss + math.inf, "The loss is inf"),
        (lambda loss: loss + (0 * loss).sqrt(), "gradient"),
        (interrupt, "interrupted"),
    ],
)
def test_a_bad_step_stops_at_the_last_good_parameters(spoil, reason):
    model, steps = regression(), iter(range(100))

    def loss_fn(*halves):
        loss = negative_elbo(*halves)
        return spoil(loss) if next(steps) == 4 else loss

    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    with pytest.warns(RuntimeWarning, match=f"after 4 of 10 steps.*{reason}"):
        losses = gp.train(model, optimizer, loss_fn, num_steps=10)
    assert -elbo(model).item() == losses[-1]
    assert gp.train(model, optimizer, num_steps=5)[-1] < losses[-1]


@pytest.mark.parametrize("prior", [False, True])
def test_a_huge_learning_rate_leaves_a_usable_model(prior):
    model = regression()
    if prior:
        model.noise = PyroSample(dist.LogNormal(0.0, 1.0))
    with pytest.warns(RuntimeWarning, match="smaller learning rate"):
        gp.train(model, torch.optim.SGD(model.parameters(), lr=1e6), num_steps=10)
    assert all(part.isfinite().all() for part in model(model.X))


def test_the_loss_uses_an_analytic_kl_and_keeps_a_deltas_density():
    def model():
        with pyro.plate("data", 10, subsample_size=2):
            pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("b", dist.Normal(0.0, 1.0))

    def guide():
        with pyro.plate("data", 10, subsample_size=2):
            pyro.sample("a", dist.Normal(1.0, 1.0))
        pyro.sample("b", dist.Delta(torch.tensor(0.0), torch.tensor(3.0)))

    assert negative_elbo(model, guide).item() == pytest.approx(
        10 * 0.5 + 3 + math.log(2 * math.pi) / 2
    )


def test_the_loss_is_unbiased_when_the_guide_reverses_the_order():
    """The guide is the model's own joint distribution, factorized the other way round."""

    def model():
        pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)), 1.0))

    def guide():
        pyro.sample("a", dist.Normal(pyro.sample("b", dist.Normal(0.0, 2**0.5)) / 2, 0.5**0.5))

    many = pyro.plate("draws", 20_000)
    assert abs(negative_elbo(many(model), many(guide))) / 20_000 < 0.03


def test_it_is_quiet_in_a_log(capsys):
    gp.train(regression(), num_steps=3)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gp.train(gp.kernels.RBF(1)), "Cannot train a RBF"),
        (lambda: gp.train(regression(), "adam"), "optimizer is 'adam'"),
        (lambda: gp.train(regression(), num_steps=1e3), "num_steps is 1000.0"),
        (lambda: gp.train(regression(), loss_fn=lambda *_: math.nan), "The loss is nan"),
        (lambda: gp.train(lazy_guide(), batches=[]), "batches is empty"),
        (lambda: gp.train(lazy_guide(), batches=[torch.ones(2)]), "must be a tuple"),
        (lambda: gp.train(SimpleNamespace(model=normal_model, guide=lambda: 0)), "latent site 'z'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
