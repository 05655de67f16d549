import os

import pyro
import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already use the cores


@pytest.fixture(autouse=True)
def clean_state():
    """Every test is in float64, seeded, with validation on and an empty parameter store."""
    torch.set_default_dtype(torch.float64)
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    with pyro.validation_enabled(True):
        yield


@pytest.fixture
def float32(clean_state):
    torch.set_default_dtype(torch.float32)
