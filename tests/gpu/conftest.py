"""Tests under XLA's CUDA backend: on a GPU, or with `python -m stand_in_gpu --gpus 4 pytest tests/gpu`."""

import jax
import pytest

from harness import HARDWARE


@pytest.fixture(autouse=True)
def gpus():
    if not HARDWARE:
        pytest.skip("no GPU, real or stand-in")
    return jax.devices("cuda")


@pytest.fixture(params=HARDWARE, ids=str)
def backend(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=[1, 4], ids=["one GPU", "four GPUs"])
def devices(request, gpus):
    if len(gpus) < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    return gpus[: request.param]
