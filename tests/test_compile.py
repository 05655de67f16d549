"""With one seed, a compiled run of `train` is the eager run."""

import math
import random
from functools import partial
from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import coin_data, coin_walk, sine
from pyro.infer import Trace_ELBO
from torch.testing import assert_close

import pyrogp as gp
from pyrogp.easyguide import GaussMarkov, easy_guide
from pyrogp.objective import Objective
from pyrogp.recording import record


def assert_same_run(build, **options):
    runs = []
    for compile in (False, True):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        module, optimizer = build()
        losses = gp.train(module, optimizer, num_steps=12, compile=compile, **options)
        losses += gp.train(module, optimizer, num_steps=3, **options)  # on the optimizer's state
        own = module.parameters() if isinstance(module, torch.nn.Module) else []
        runs.append((losses, [*pyro.get_param_store().values(), *own]))
    assert_close(*runs, rtol=1e-7, atol=1e-9)


def test_a_guide_with_a_shorter_last_minibatch():
    data, rows, size = coin_data(3, 10)

    def guide(self, batch, rows, size):
        self.map_estimate("drift")
        with self.plate("series", size, subsample=rows):
            loc = pyro.param("loc", torch.zeros(size, 3), event_dim=1)
            scale = pyro.param("scale", torch.ones(3))
            self.group("state").sample("path", GaussMarkov(loc, scale, 0.5))

    def build():
        optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.9, "clip_norm": 1.0})
        return easy_guide(coin_walk)(guide), optimizer

    batches = [(data[:, part], part, size) for part in rows.split(4)]
    assert_same_run(build, batches=batches, loss_fn=Trace_ELBO())


def small(twist=lambda mean: mean):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(twist(mean), 1.0), obs=y)

    def guide(y):
        pyro.sample("mean", dist.Normal(pyro.param("loc", torch.tensor(1.0)), 0.1))

    return SimpleNamespace(model=model, guide=guide)


@pytest.mark.parametrize(
    "optimizer",
    [None, partial(torch.optim.SGD, lr=0.1, momentum=0.5), partial(torch.optim.AdamW, lr=0.1)],
)
def test_optimizers(optimizer):
    assert_same_run(lambda: (small(), optimizer), batches=[(torch.tensor(y),) for y in (1.0, 2.0)])


def test_gp_models():
    X, y = sine(12)
    assert_same_run(lambda: (gp.models.GPRegression(X, y, gp.kernels.Matern32(1)), None))


@pytest.mark.parametrize("kind", ["SparseGPRegression", "VariationalGP", "VariationalSparseGP"])
def test_the_recorded_gradients_of_other_models(kind):
    X, y = sine(12)
    arguments = [X, y, gp.kernels.Exponential(1)]
    if "Sparse" in kind:
        arguments.append(X[:4])
    if "Variational" in kind:
        arguments.append(gp.likelihoods.StudentT())
    objective = Objective(getattr(gp.models, kind)(*arguments))
    objective.evaluate()
    parameters = list(objective.parameters)
    recording = record(lambda _: objective.loss(), parameters, [])
    for p in parameters:
        p.data += 0.1 * torch.rand_like(p)
    found = recording.graph(*parameters, *recording.held)
    assert_close(found, [objective.evaluate(), *(p.grad for p in parameters)])


@pytest.mark.parametrize(
    ("twist", "message"),
    [
        (
            lambda mean: mean if mean > 0 else -mean,
            "depends on a tensor's value, at line .*test_compile",
        ),
        (lambda mean: math.exp(mean.item()), "depends on a tensor's value"),
        (lambda mean: mean + torch.tensor(mean.detach().numpy()), "depends on a tensor's value"),
        (lambda mean: mean + random.random(), "differs from one run to the next"),
        (lambda mean: mean[None][mean[None] > 0].sum(), "a shape in it depends"),
    ],
)
def test_what_cannot_be_recorded_is_refused(twist, message):
    with pytest.raises(ValueError, match=message):
        gp.train(small(twist), batches=[(torch.tensor(1.0),)], num_steps=3, compile=True)


def test_a_bad_batch_keeps_the_last_good_parameters():
    batches = [(torch.tensor(y),) for y in (1.0, 2.0, 3.0, math.inf)]
    kept = []
    for compile in (False, True):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        with pytest.warns(RuntimeWarning, match="stopped after 3"):
            gp.train(small(), batches=batches, compile=compile)
        kept.append(pyro.param("loc"))
    assert_close(*kept)


def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    config = pytest.importorskip("torch._inductor.config")
    settings = config.patch({"cpp.cxx": ("no-such-compiler",)})
    with settings, pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler"):
        gp.train(small(torch.sinh), batches=[(torch.tensor(1.0),)], compile=True)


def test_a_number_that_changes_behind_its_back_is_noticed():
    weight = [1.0]

    def batches():
        for value in [1.0] * 5 + [3.0] * 20:
            weight[0] = value
            yield (torch.tensor(1.0),)

    with pytest.raises(ValueError, match="has changed since it was recorded"):
        gp.train(small(lambda mean: weight[0] * mean), batches=batches(), compile=True)
