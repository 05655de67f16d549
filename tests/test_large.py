"""Streaming, data on disk, loaders, and following the data's device."""

import copy
from functools import partial

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from oracles import elbo, gradients, sine
from pyro.nn import PyroSample
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyrogp as gp
from pyrogp import kernels as k
from pyrogp import likelihoods, models


@pytest.mark.parametrize("warped", [False, True])
@pytest.mark.parametrize("approx", ["VFE", "FITC", None])
def test_chunks_give_the_whole_answer(approx, warped, monkeypatch):
    X, y = sine(200_000)
    y[5] = torch.nan
    kernel = k.Warping(k.Matern32(1), torch.sqrt) if warped else k.Matern32(1)
    if approx:
        model = models.SparseGPRegression(X + 0.1, y, kernel, 16, approx=approx)
    else:
        model = models.VariationalSparseGP(X + 0.1, y, kernel, 16, likelihoods.Gaussian())
    (kernel.kern if warped else kernel).variance = PyroSample(dist.LogNormal(0.0, 1.0))
    (kernel.kern if warped else kernel).autoguide("variance", dist.Normal)
    assert len(model._chunks()[0]) > 1
    found = []
    for _ in range(2):
        torch.manual_seed(1)
        found.append((value := elbo(model), gradients(value, model.parameters())))
        monkeypatch.setattr(type(model), "_chunks", lambda self: ([slice(0, len(self.X))], True))
    assert_close(*found, atol=1e-4, rtol=1e-6)


def test_a_large_prediction_keeps_no_blocks_for_its_gradient():
    model, Xnew, kept = (
        models.SparseGPRegression(*sine(300), k.Matern32(1), 100),
        torch.rand(50_000),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        total = sum(model(Xnew)).sum()
    assert sum(kept) < 10**6
    pieces = sum(sum(model(part)).sum() for part in Xnew.chunk(5))
    assert_close(
        gradients(total, model.parameters()),
        gradients(pieces, model.parameters()),
        atol=1e-6,
        rtol=1e-6,
    )


def test_arrays_on_disk_are_not_copied(tmp_path):
    X = np.random.default_rng(0).random((1_100_000, 4))
    for name, array in (("X", X), ("y", X[:, 0])):
        np.save(tmp_path / name, array)
    X, y = (
        np.load(tmp_path / f"{name}.npy", mmap_mode=mode)
        for name, mode in (("X", "r+"), ("y", "r"))
    )
    model = models.SparseGPRegression(X, y, k.RBF(4), 3)
    posterior = model.posterior()
    assert model.X.data_ptr() == posterior.snapshots[0].X.data_ptr() == X.ctypes.data
    before, X[:1000] = posterior(X[-2:]).mean, 0.5
    assert_close(posterior(X[-2:]).mean, before)
    assert not torch.equal(model.predict(X[-2:]).mean, before)
    with pytest.raises(ValueError, match="changed since"):
        posterior.leave_one_out()


def test_a_loader_stands_for_its_whole_data_set():
    X, y = sine(60)
    loader = DataLoader(TensorDataset(X, y), batch_size=20)
    whole, small = (
        models.VariationalSparseGP(X[:n], y[:n], k.RBF(1), X[::10], likelihoods.Gaussian())
        for n in (60, 5)
    )
    for batches in (loader, list(loader)):
        losses = gp.train(
            small, torch.optim.SGD(small.parameters(), 0.0), batches=batches, num_steps=3
        )
        assert_close(np.mean(losses), -elbo(whole).item())
    with pytest.raises(ValueError, match="num_data"):
        gp.train(small, batches=iter(loader))


def test_inducing_inputs_by_number():
    X = torch.rand(500, 2) * torch.tensor([1e-6, 1e6])
    Xu = models.SparseGPRegression(X, X[:, 0], k.RBF(2), 25).Xu.detach()
    assert torch.cdist(X / X.std(0), Xu / X.std(0)).min(1).values.max() < 0.8
    assert models.SparseGPRegression(
        torch.arange(30) % 3, torch.rand(30), k.RBF(1), 10
    ).Xu.tolist() == [0, 1, 2]


BUILDERS = {
    "exact": lambda X, y: models.GPRegression(X, y, k.Matern52(1) + k.Periodic(1)),
    "sparse": lambda X, y: models.SparseGPRegression(X, y, k.RBF(1), 5),
    "variational": lambda X, y: models.VariationalGP(X, y, k.RBF(1), likelihoods.StudentT()),
    "both": lambda X, y: models.VariationalSparseGP(
        X, y > 0, k.RBF(1), 5, likelihoods.MultiClass(2)
    ),
    "neighbours": lambda X, y: models.VecchiaGP(X, y, k.Matern32(1), num_neighbors=4),
    "state space": lambda X, y: models.StateSpaceGP(
        X, y > 0, k.Matern32(1) * k.Periodic(1), likelihoods.Binary()
    ),
}


def use(model, X):
    losses, posterior = gp.train(model, num_steps=3), model.posterior()
    posterior.predict(X).sample((2,))
    return losses, model(X, full_cov=True), posterior.leave_one_out().log_prob(model.y)


@pytest.mark.parametrize("name", BUILDERS)
def test_nothing_is_made_on_the_default_device(name, monkeypatch):
    # With no default device set, as_tensor leaves a tensor where it is.
    monkeypatch.setattr(torch, "as_tensor", partial(torch.as_tensor, device="cpu"))
    X, y = sine(20)
    twin = copy.deepcopy(model := BUILDERS[name](X, y))
    with torch.device("meta"):  # which holds no values, so anything that is made there fails
        found = use(twin, X)
    assert_close(found, use(model, X))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", BUILDERS)
def test_cuda(name):
    X, y = sine(20)
    twin = copy.deepcopy(model := BUILDERS[name](X, y)).to("cuda")
    assert_close(use(twin, X.cuda()), use(model, X), check_device=False, atol=1e-5, rtol=1e-5)
