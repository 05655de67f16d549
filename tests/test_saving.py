"""What is saved comes back whole, in this process, in a new one and from older files."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from oracles import coin_data, coin_walk, sine
from pyro.nn import PyroParam, PyroSample
from torch.distributions import constraints
from torch.testing import assert_close

import pyrogp as gp
from pyrogp import kernels as k
from pyrogp import likelihoods, models
from pyrogp.easyguide import MarkovGuide, easy_guide

SAVED = Path(__file__).parent / "saved"


def rich_kernel():
    shared = k.Matern32(1)
    kernel = (
        (shared * k.Periodic(1, period=2.0).fix("period")).named("wave")
        + shared
        + k.Polynomial(1, degree=2)
        + 0.5
    )
    shared.lengthscale = PyroSample(dist.Gamma(2.0, 1.0))
    shared.autoguide("lengthscale", dist.Normal)
    shared.variance = PyroParam(torch.tensor(1.5), constraints.interval(1.0, 3.0))
    return kernel


MODELS = {
    "exact": lambda X, y: models.GPRegression(X, y, rich_kernel(), torch.rand(len(y))),
    "sparse": lambda X, y: models.SparseGPRegression(X, y, k.Exponent(k.RBF(1)), 4, approx="FITC"),
    "variational": lambda X, y: models.VariationalGP(
        X, y, k.Separate(k.RBF(1), k.Linear(1)), likelihoods.Heteroscedastic()
    ),
    "both": lambda X, y: models.VariationalSparseGP(
        X, y > 0, k.RBF(1), 4, likelihoods.MultiClass(2), num_data=99, whiten=True
    ),
    "series": lambda X, y: models.StateSpaceGP(
        X, y > 0, k.Season(1, harmonics=2) + k.Brownian(1), likelihoods.Binary()
    ),
    "neighbours": lambda X, y: models.VecchiaGP(
        X.float(), y.float(), k.RationalQuadratic(1), num_neighbors=3
    ),
    "latent": lambda X, y: models.GPLVM(
        models.SparseGPRegression(X[:, None], y[None], k.Coregionalize(1), 3)
    ),
}


def again(obj, tmp_path, into=None):
    gp.save(obj, tmp_path / "file")
    return gp.load(tmp_path / "file", into)


def answers(model):
    return model.predict(torch.tensor([0.5, 7.0])).log_prob(torch.ones(2))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts_and_trains_as_before(name, tmp_path):
    gp.train(model := MODELS[name](*sine(15)), num_steps=5)
    found = []
    for each in (model, again(model, tmp_path)):
        torch.manual_seed(0)
        getattr(each, "_neighbors", {}).clear()  # which are found again, and not saved
        found.append(
            (
                repr(each),
                each.posterior()(torch.tensor([0.5, 7.0])).components[0][:2],
                gp.train(each, num_steps=3),
            )
        )
    assert found[0][0] == found[1][0]
    assert_close(found[0][1:], found[1][1:], atol=0, rtol=0)


def test_own_code_is_restored_into_a_placeholder(tmp_path):
    def build(X, y):
        network = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh())
        return models.VariationalGP(
            X[:, None], y, k.Warping(k.RBF(3), network), likelihoods.StudentT(), lambda X: X[:, 0]
        )

    gp.train(model := build(*sine(15)), num_steps=5)
    with pytest.raises(ValueError, match="into="):
        again(model, tmp_path)
    assert torch.equal(
        answers(again(model, tmp_path, build(torch.zeros(2), torch.zeros(2)))), answers(model)
    )
    other = models.GPRegression(*sine(3), k.RBF(1))
    with pytest.raises(ValueError, match="`into` has GPRegression"):
        again(model, tmp_path, other)
    assert len(other.X) == 3


def amortized():
    outside = torch.nn.Linear(3, 3)

    @easy_guide(coin_walk)
    def guide(self, batch, rows, size):
        self.map_estimate("drift")
        if not hasattr(self, "encoder"):
            self.encoder = torch.nn.Linear(3, 3)
        scale = pyro.param("scale", torch.ones(3), constraint=constraints.positive)
        loc = pyro.module("outside", outside)(self.encoder(batch.T))
        return self.group("state").sample("path", dist.Normal(loc, scale).to_event(1))[1]

    return guide


@pytest.mark.parametrize(
    "build",
    [amortized, lambda: MarkovGuide(coin_walk), lambda: MarkovGuide(coin_walk, others="gaussian")],
)
def test_a_guide_keeps_every_parameter(build, tmp_path):
    args, guide = coin_data(3, 8), build()
    gp.train(guide, batches=[args], num_steps=10)
    gp.save(guide, tmp_path / "file")
    torch.manual_seed(1)
    expected = guide(*args)
    pyro.clear_param_store()
    loaded = gp.load(tmp_path / "file", into=build())
    torch.manual_seed(1)
    assert_close(loaded(*args), expected, atol=0 if build is amortized else 5e-3, rtol=0)
    assert_close(
        loaded.drift if hasattr(guide, "drift") else loaded.loc,
        guide.drift if hasattr(guide, "drift") else guide.loc,
        atol=0,
        rtol=0,
    )


FRAME = pd.DataFrame(
    {
        "x": np.linspace(0, 5, 24),
        "kind": list("abc") * 8,
        "day": pd.date_range("2020", periods=24, freq="MS", tz="Europe/Oslo"),
    }
)


def fitted_objects():
    y = np.sin(FRAME["x"]) + 0.1 * np.cos(7 * FRAME.index)
    gp.train(model := models.GPRegression(*sine(15), rich_kernel()), num_steps=5)
    return {
        "regressor": gp.GPRegressor().fit(FRAME, y),
        "classifier": gp.GPClassifier(k.RBF(5), random_state=3).fit(
            FRAME, np.where(y > 0, "up", "down")
        ),
        "forecaster": gp.GPForecaster(["1 year", pd.Timedelta(days=100)]).fit(FRAME["day"], y),
        "model": model,
    }


def outputs(name, obj):
    if name == "model":
        return answers(obj).tolist()
    found = (
        obj.forecast(2)
        if name == "forecaster"
        else obj.predict_proba(FRAME[:2])
        if name == "classifier"
        else obj.predict(FRAME[:2], True)
    )
    return np.ravel(found).tolist()


def test_a_new_process_predicts_identically(tmp_path):
    objects = fitted_objects()
    for name, obj in objects.items():
        gp.save(obj, tmp_path / name)
    script = f"""from test_saving import *
torch.set_num_threads({torch.get_num_threads()})
paths = Path({str(tmp_path)!r}).iterdir()
print(json.dumps({{path.name: outputs(path.name, gp.load(path)) for path in paths}}))"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=SAVED.parent))
    assert found == {name: outputs(name, obj) for name, obj in objects.items()}
    assert gp.load(tmp_path / "forecaster").seasons == objects["forecaster"].seasons


@pytest.mark.parametrize("name", ["regressor", "classifier", "forecaster", "model"])
def test_files_of_format_1_still_open(name):
    """These files are never to be written again."""
    expected = json.loads((SAVED / "format_1.json").read_text())[name]
    assert_close(
        outputs(name, gp.load(SAVED / f"format_1_{name}.pyrogp")), expected, atol=1e-6, rtol=1e-6
    )


def test_bad_files(tmp_path):
    gp.save(k.RBF(1), path := tmp_path / "file")
    good, planted = path.read_bytes(), tmp_path / "planted"
    for content, message in [
        (good[:-4], "cut short"),
        (b"", "cut short"),
        (
            pickle.dumps(type("Trap", (), {"__reduce__": lambda _: (open, (str(planted), "w"))})()),
            "not written by",
        ),
        (safetensors.torch.save({"a": torch.ones(1)}), "not written by"),
        (good.replace(b'"version":"1"', b'"version":"2"'), "upgrade pyrogp"),
        (good[:-1] + b"\x01", "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            gp.load(path)
    assert not planted.exists()


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    gp.save(k.RBF(1, 2.0), path := tmp_path / "file")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gp.save(k.RBF(1, 3.0), path)
    assert gp.load(path).variance == 2 and list(tmp_path.iterdir()) == [path]


def test_nothing_is_silently_lost(tmp_path):
    X, y = sine(5)
    for saved, into, name in [
        (k.Polynomial(2, degree=3), k.Polynomial(2), "degree"),
        (k.RBF(2, active_dims=[0, 1]), k.RBF(2, active_dims=[1, 0]), "active_dims"),
        (
            models.GPRegression(X, y, k.RBF(1), None, torch.sin),
            models.GPRegression(X, y, k.RBF(1)),
            "mean_function",
        ),
    ]:
        with pytest.raises(ValueError, match=f"differs .* in {name}"):
            again(saved, tmp_path, into)
    for labels in (pd.cut(FRAME["x"], 2), pd.Series([(1, 2), (3, 4)] * 12)):
        classifier = gp.GPClassifier().fit(FRAME, labels)
        assert list(again(classifier, tmp_path).predict(FRAME)) == list(classifier.predict(FRAME))
    with pytest.raises(ValueError, match="No file can hold the bytes"):
        gp.save(gp.GPClassifier().fit(FRAME, pd.Series([b"a", b"b"] * 12)), tmp_path / "file")
