import sys

import jax
import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # JAX has CUDA on Linux alone.


@pytest.fixture(autouse=True)
def _on_the_cpu():
    """On a machine with a GPU, plans would otherwise go to it, and not to the stand-in."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
