"""The FFI handlers check their own buffers, whatever Python sends them."""

import re

import jax
import numpy as np
import pytest

from jax_attn._backends.cpu import backend as cpu
from support import derivatives
from support.harness import make_inputs, run
from support.sparse import sparse_inputs

FORWARD, TANGENT, BACKWARD = (f"jax_attn_cpu_{name}" for name in ("forward", "tangent", "backward"))
INPUTS = make_inputs(2, 20, 24, heads=4, key_heads=2, dim=8, dtype=np.float16) | {
    "bias": np.zeros((4, 20, 24), np.float32),
    "mask": np.ones((20, 24), bool),
    "query_seq_lengths": np.array([20, 3]),
    "key_value_seq_lengths": np.array([5, 24]),
    "query_segment_ids": np.zeros((2, 20), np.int32),
    "key_value_segment_ids": np.zeros((2, 24), np.int32),
    "alibi_slopes": np.zeros(4, np.float32),
    "sinks": np.zeros(4, np.float32),
    "scale": np.array(0.5, np.float32),
    "query_positions": np.zeros((2, 20), np.int32),
    "key_value_positions": np.zeros((2, 24), np.int32),
    "local_window_size": np.array([3, 4]),
    "return_max_logit": True,
    "dropout_rate": 0.5,
    "dropout_rng": jax.random.key(0),
    "d_log_sum_exp": np.zeros((2, 20, 4), np.float32),
}
SPARSE = sparse_inputs(2, 20, 24, heads=4, key_heads=2, count=5, dim=8, dtype=np.float16) | {"return_weights": True}


@pytest.fixture(scope="module")
def calls():
    """For each handler, the types of a valid call's inputs and results, and its attributes."""
    found, ffi_call = {}, jax.ffi.ffi_call

    def recording(target, results):
        def call(*inputs, **attributes):
            is_second = target == BACKWARD and "directions" in attributes["names"]
            found["second" if is_second else "sparse " * ("indices" in attributes["names"]) + target] = (
                [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs],
                results,
                attributes,
            )
            return ffi_call(target, results)(*inputs, **attributes)

        return call

    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setattr(cpu, "ffi_call", recording)
        run(INPUTS)
        run(SPARSE)
        derivatives.run(INPUTS | {"scale": 0.5}, ["jvp-of-vjp"])
    return found


def invoke(target, inputs, results, attributes):
    arrays = [np.zeros(x.shape, x.dtype) for x in inputs]
    target = BACKWARD if target == "second" else target.removeprefix("sparse ")
    return jax.block_until_ready(jax.ffi.ffi_call(target, results)(*arrays, **attributes))


def longer(x):
    """Along an axis that the other buffers fix."""
    axis = min(2, x.ndim - 1)
    return x.update(shape=tuple(size + (at == axis) for at, size in enumerate(x.shape)))


CHANGES = {
    "size": longer,
    "rank": lambda x: x.update(shape=(*x.shape, 2)),
    "dtype": lambda x: x.update(dtype=np.int8),
}


@pytest.mark.parametrize(
    "change", ["size", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("rank", "dtype"))]
)
@pytest.mark.parametrize("target", [FORWARD, TANGENT, BACKWARD, "second", f"sparse {FORWARD}", f"sparse {BACKWARD}"])
def test_each_wrong_buffer_is_refused(calls, target, change):
    inputs, results, attributes = calls[target]
    invoke(target, inputs, results, attributes)
    buffers = [*inputs, *results]
    for at in (at for at, x in enumerate(buffers) if x.size):
        wrong = [CHANGES[change](x) if place == at else x for place, x in enumerate(buffers)]
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"jax_attn's CPU kernel: `\w+` has"):
            invoke(target, wrong[: len(inputs)], wrong[len(inputs) :], attributes)


@pytest.mark.parametrize("target", [FORWARD, TANGENT, BACKWARD, "second"])
def test_anything_missing_is_named(calls, target):
    inputs, results, attributes = calls[target]
    for name in ("value", "key_segments", "key_positions", "key_noise", "row_sum"):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"`{name}` is missing"):
            invoke(target, inputs, results, attributes | {"names": re.sub(rf"\b{name}\b", "x", attributes["names"])})
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"`names` is missing.*Another release"):
        invoke(target, inputs, results, {})


@pytest.mark.parametrize("name", ["slopes", "drop_below"])
def test_what_no_kernel_reads_is_refused(calls, name):
    inputs, results, attributes = calls[FORWARD]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="`novelty` is unknown to the kernels"):
        invoke(FORWARD, inputs, results, attributes | {"names": attributes["names"].replace(name, "novelty")})
