"""Tests under XLA's CUDA backend: on a GPU, or on stand-in GPUs as docs/internals/simulator.md describes."""

import shutil

import jax
import pytest

from jax_attn._backends.cuda import nvrtc, verdicts
from jax_attn._core.verification import first_use
from support.harness import HARDWARE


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


@pytest.fixture
def verifying(tmp_path_factory, monkeypatch):
    """Turns verification on, with no stored verdicts. Yields the kernel cache's folder, which these tests share."""
    folder = tmp_path_factory.getbasetemp() / "kernels"
    monkeypatch.setenv("JAX_ATTN_VERIFY", "1")
    monkeypatch.setenv("JAX_ATTN_CACHE_DIR", str(folder))

    def forget():
        shutil.rmtree(folder / "verdicts", ignore_errors=True)
        first_use._known.clear()
        verdicts.fingerprint.cache_clear()
        nvrtc._compile_kernel.cache_clear()  # The stand-in finds a cubin's PTX in the folder.
        jax.clear_caches()

    least_seconds = jax.config.jax_persistent_cache_min_compile_time_secs  # A veto on an Auto mesh raises it.
    forget()
    yield folder
    jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)
    forget()
