import os

import jax
import pytest

os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture(autouse=True)
def promoting(others_may_promote):
    """The libraries' own code does."""
    with jax.numpy_rank_promotion("allow"):
        yield
