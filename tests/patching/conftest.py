import os

import pytest

os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture(autouse=True)
def promoting(others_may_promote):
    """The libraries' own code does."""
    import jax

    with jax.numpy_rank_promotion("allow"):
        yield
