"""`apply_rope` against complex products in NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn import apply_rope
from support.kv_caches import LAYOUTS, in_layout, normal, per_token_in_layout, rotate

X, POSITIONS = normal(2, 5, 3, 8), np.array([[0, 1, 2, 3, 4], [70, 3, 3, -2, 9]])
CASES = {
    "default": ({}, 1e4 ** -(np.arange(4) / 4)),
    "part, interleaved": ({"theta": 100, "dim": 4, "interleaved": True}, [1, 0.1]),
    "frequencies, scaled": ({"frequencies": [0.5, 2, 0.25], "scale": 1.5}, [0.5, 2, 0.25]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_the_rotation(case, layout):
    options, frequencies = CASES[case]
    rope = jax.jit(lambda x, positions: apply_rope(x, positions, **options, **LAYOUTS[layout]))
    for x, positions in ((X, POSITIONS), (X, POSITIONS[1] / 2), (X[:1], POSITIONS)):
        expected = rotate(np.broadcast_to(x, X.shape), positions, frequencies, "interleaved" in options)
        expected[..., : 2 * len(frequencies)] *= options.get("scale", 1)
        got = rope(in_layout(x, layout), per_token_in_layout(positions, layout))
        np.testing.assert_allclose(in_layout(got, layout), expected, atol=2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_pair_reads_its_own_coordinate(layout):
    axes, frequencies, coordinates = [2, 0, 2, 1], np.array([1, 0.5, 2, 0.1]), 9 * normal(2, 5, 3, seed=1)
    rope = jax.jit(lambda x, at: apply_rope(x, at, frequencies=frequencies, axes=axes, **LAYOUTS[layout]))
    for x, at in ((X[:1], coordinates), (X, coordinates[0])):
        expected = np.broadcast_to(x, X.shape)
        for axis in range(3):
            expected = rotate(expected, at[..., axis], frequencies * np.equal(axes, axis))
        got = rope(in_layout(x, layout), at.swapaxes(0, 1) if at.ndim == 3 and layout == "time-major" else at)
        np.testing.assert_allclose(in_layout(got, layout), expected, atol=2e-5)


def test_it_keeps_a_narrow_dtype_but_computes_its_angles_in_float32_and_takes_a_traced_theta():
    x, positions = X[0].astype(jnp.bfloat16), 4001 + np.arange(5)
    got = jax.jit(lambda theta: apply_rope(x, positions, theta=theta, dim=4))(100.0)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(got), rotate(np.float32(x), positions, [1, 0.1]), atol=2e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[0, 0]}, "`x` must have the shape"),
        ({"x": X > 0}, "`x` must have a floating-point dtype"),
        ({"positions": POSITIONS[:, :1]}, "one position for each of 5 tokens"),
        ({"positions": POSITIONS[:, 0]}, r"`positions` has shape \(2,\)"),
        ({"positions": np.zeros((3, 5))}, r"`positions` has shape \(3, 5\)"),
        ({"positions": POSITIONS > 0}, "`positions` must hold real numbers"),
        ({"theta": 0}, "`theta` must be positive"),
        ({"dim": 3}, "`dim` must be even"),
        ({"dim": 2, "frequencies": [1]}, "`frequencies` takes the place of `theta` and `dim`"),
        ({"frequencies": [1] * 5}, "`frequencies` must be 1 to 4"),
        ({"interleaved": "yes"}, "`interleaved` must be True or False"),
        ({"axes": 2}, "`axes` must be a sequence"),
        ({"axes": [0, 1]}, "`axes` needs an entry for each of the 4"),
        ({"axes": [0, 1, 0, 1]}, "`positions` must have the shape"),
        ({"axes": [0, 1, 2, 2], "positions": np.zeros((2, 5, 2))}, r"must have the shape \(2, 5, 3\)"),
        ({"x": X[:, :2], "axes": [0, 1, 0, 1], "positions": np.zeros((2, 2))}, "with the coordinates last"),
        ({"scale": "2"}, "`scale` must be a real number"),
        ({"time_major": True, "heads_first": True}, "`heads_first`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: apply_rope(**{"x": X, "positions": POSITIONS} | arguments))


@pytest.mark.interface
@pytest.mark.parametrize("has_gradient", [False, True])
def test_sines_are_computed_once_for_all_heads(has_gradient):
    def run(x, positions):
        rotated, pull_back = jax.vjp(lambda x: apply_rope(x, positions), x)
        return pull_back(x) if has_gradient else rotated

    text = jax.jit(run).lower(np.zeros((2, 5, 37, 64), np.float32), POSITIONS).compile().as_text()
    with_waves = [computation for computation in text.split("\n\n") if re.search(r" (co)?sine\(", computation)]
    assert with_waves and not any(",37," in computation for computation in with_waves)
