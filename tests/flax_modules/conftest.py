import jax
import pytest


@pytest.fixture
def flax_may_promote():
    """For mixed dtypes in Flax's own projections and norms, which strict promotion would refuse in any model."""
    with jax.numpy_dtype_promotion("standard"):
        yield
