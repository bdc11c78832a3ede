import jax
import numpy as np
import pytest

from jax_attn import from_zigzag, to_zigzag
from support.meshes import EXPLICIT, make_mesh, placed

ORDER = [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_host_arrays_stay_on_the_host(axis):
    x = np.arange(12**3).reshape(12, 12, 12) << 40
    reordered = to_zigzag(x, 3, axis=axis)
    np.testing.assert_array_equal(reordered, x.take(ORDER, axis), strict=True)
    np.testing.assert_array_equal(from_zigzag(reordered, 3, axis=axis), x, strict=True)


def test_sharded_arrays_keep_their_sharding_and_have_gradients():
    mesh, host = make_mesh(EXPLICIT, data=2, ring=3), np.arange(24.0, dtype=np.float32).reshape(2, 12)
    (x,) = placed(mesh, jax.P("data", "ring"), host)
    reordered, pull_back = jax.vjp(lambda x: to_zigzag(x, 3, axis=1), x)
    assert reordered.sharding == x.sharding
    np.testing.assert_array_equal(reordered, host[:, ORDER])
    np.testing.assert_array_equal(pull_back(reordered)[0], host)
    np.testing.assert_array_equal(from_zigzag(reordered, 3, axis=1), host)


@pytest.mark.parametrize(
    ("shards", "axis", "error", "message"),
    [
        (4, 1, ValueError, "multiple of 8, but axis 1 of `x` has 12"),
        (0, 1, ValueError, "`shards` must be the number of devices"),
        (3, 2, ValueError, r"`axis` .* shape \(2, 12\); got 2"),
        (1.5, 1, TypeError, "`shards` must be an integer"),
    ],
)
def test_bad_arguments(shards, axis, error, message):
    with pytest.raises(error, match=message):
        to_zigzag(np.zeros((2, 12)), shards, axis=axis)
