"""Eight CPU devices, and the backends that the conformance suite runs on."""

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# The suite compiles thousands of tiny programs, and would otherwise spend most of its time optimising them.
jax.config.update("jax_disable_most_optimizations", True)
pytest.register_assert_rewrite("harness", "reference")

from harness import Backend  # noqa: E402

BACKENDS = [Backend("xla"), Backend("cpu")]


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Each backend in turn, as the default implementation."""
    with request.param.active():
        yield request.param
