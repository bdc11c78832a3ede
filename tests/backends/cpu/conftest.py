import jax
import pytest

from jax_attn._extension import native


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    native.cpu.prefer_variant("")
    native.cpu.assume_threads(0)


@pytest.fixture(params=native.cpu.runnable_variants())
def variant(request):
    """Each build of the kernels that this processor can run."""
    native.cpu.prefer_variant(request.param)
    return request.param
