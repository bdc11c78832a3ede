"""Where devices merge parts of a row, they merge the output's remainder too, and the output keeps its bits."""

import functools

import numpy as np
import pytest

from support import derivatives, harness, reference
from support.hard_gradients import dominant_key, large_means, relative_error
from support.layouts import TIME_MAJOR
from support.meshes import AUTO, EXPLICIT, make_mesh, run_sharded
from support.rings import run_ring

pytestmark = pytest.mark.slow


def with_split_keys(inputs, **how):
    return run_sharded(inputs, make_mesh(AUTO, context=4), {"s": "context"}, **how)


def only_forward(function, static, arrays):
    arguments = {name: x for name, x in arrays.items() if name != "d_output"}
    return {"output": function(**arguments, **static, return_residual=True)[0]}


@pytest.mark.parametrize(
    ("run", "inputs"),
    [
        (run_ring, dominant_key(queries=128)),
        (run_ring, large_means() | {"implementation": "xla"}),
        (with_split_keys, large_means(np.float16, queries=8)),
    ],
    ids=["ring", "ring of xla", "split keys"],
)
def test_gradients_stay_precise(run, inputs):
    got, _ = run(inputs, layout=TIME_MAJOR)
    harness.assert_matches_reference(harness.Backend("cpu"), got, inputs)
    np.testing.assert_array_equal(run(inputs, layout=TIME_MAJOR, step=only_forward)[0]["output"], got["output"])


def test_a_rings_second_derivative_is_within_a_rounding():
    inputs, orders = derivatives.completed(large_means()), ["vjp-of-vjp"]
    got, _ = run_ring(inputs, step=functools.partial(derivatives.step, orders))
    for name, expected in derivatives.expected(inputs, orders).items():
        assert relative_error(got[name], expected) < 2.0**-8, name


def test_a_ring_in_tf32():
    inputs = dominant_key(np.float32)
    inputs |= {name: reference.round_to_tf32(inputs[name]) for name in ("query", "key")}
    with harness.SM80.active():
        got, _ = run_ring(inputs, make_mesh(EXPLICIT, ring=2))
    harness.assert_matches_reference(harness.SM80, got, inputs)
