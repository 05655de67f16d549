"""Two processes on loopback, with uneven shards, against one process."""

import os
import subprocess
import sys

import pytest
import sharded
import torch
from oracles import sine
from torch.testing import assert_close

import pyrogp as gp


def test_two_ranks_give_the_answer_of_one(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*torchrun, *options, sharded.__file__, tmp_path]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "noticed").exists()
    expected = sharded.jobs(slice(None), False)
    for rank in (0, 1):
        for name, found in torch.load(tmp_path / f"{rank}.pt").items():
            tolerance = 1e-7 if name.startswith("train") else 0.01  # `fit` starts from a shard
            assert_close(
                found,
                expected[name],
                atol=tolerance,
                rtol=0,
                msg=lambda text, name=name: f"{name}: {text}",
            )


def test_without_torchrun():
    with pytest.raises(ValueError, match="torchrun"):
        gp.train(gp.models.SparseGPRegression(*sine(9), gp.kernels.RBF(1), 3), distributed=True)
