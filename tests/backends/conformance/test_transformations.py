"""The function under JAX's transformations, on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import assert_matches_reference, check, make_inputs, run
from support.layouts import TIME_MAJOR

pytestmark = pytest.mark.interface

BF16 = jnp.bfloat16
attend = jax_attn.dot_product_attention


def mapped(*names, axis=0):
    """The function under a `vmap` of the named arguments along `axis`."""

    def function(**arguments):
        varied = {name: arguments.pop(name) for name in names}
        return jax.vmap(lambda varied: attend(**varied, **arguments), axis, axis)(varied)

    return function


def test_eager_calls_and_gradients(backend):
    inputs = make_inputs(queries=20, dtype=BF16)
    output, pull_back = jax.vjp(attend, inputs["query"], inputs["key"], inputs["value"])
    got = dict(zip(("d_query", "d_key", "d_value"), pull_back(inputs["d_output"]), strict=True))
    assert_matches_reference(backend, got | {"output": output}, inputs)
    with jax.disable_jit():
        np.testing.assert_array_equal(attend(inputs["query"], inputs["key"], inputs["value"]), output)


def test_vmap_with_a_shared_mask_and_bias(backend):
    rng = np.random.default_rng(1)
    inputs = make_inputs(2, 64, heads=28, key_heads=4, dim=32, dtype=BF16)
    inputs |= {"mask": rng.random((1, 1, 64, 64)) < 0.7, "bias": rng.standard_normal((64,), np.float32)}
    assert_matches_reference(backend, run(inputs, function=mapped("query", "key", "value")), inputs)


def test_vmap_over_segment_ids_alone(backend):
    inputs = make_inputs(queries=20, dtype=BF16)
    ids = np.random.default_rng(1).integers(3, size=(3, 20), dtype=np.int32)
    arrays = [inputs[name][0] for name in ("query", "key", "value")]
    output = jax.vmap(lambda ids: attend(*arrays, query_segment_ids=ids))(ids)
    repeated = {name: x.repeat(3, axis=0) for name, x in inputs.items()}
    assert_matches_reference(backend, {"output": output}, repeated | {"query_segment_ids": ids})


def test_vmap_of_time_major_inputs(backend):
    inputs = make_inputs(3, 20, dtype=BF16)
    got = run(inputs, layout=TIME_MAJOR, function=mapped("query", "key", "value", axis=1))
    assert_matches_reference(backend, got, inputs)


def test_jacobian(backend):
    inputs = make_inputs(2, 2, 3, heads=2, dim=8, dtype=BF16)
    jacobians = jax.jit(jax.jacobian(attend, (0, 1, 2)))(inputs["query"], inputs["key"], inputs["value"])
    for index in [(0, 0, 0, 0), (1, 0, 1, 5), (1, 1, 1, 7)]:
        one_hot = np.zeros_like(inputs["d_output"])
        one_hot[index] = 1
        got = {name: x[index] for name, x in zip(("d_query", "d_key", "d_value"), jacobians, strict=True)}
        assert_matches_reference(backend, got, inputs | {"d_output": one_hot})


def test_several_batch_axes_with_a_partly_broadcast_bias_and_mask(backend):
    rng = np.random.default_rng(1)
    flat = make_inputs(6, 20, dtype=BF16)
    bias, mask = rng.standard_normal((1, 3, 1, 20, 20), np.float32), rng.random((2, 1, 2, 20, 20)) < 0.7
    got = run({name: x.reshape(2, 3, *x.shape[1:]) for name, x in flat.items()} | {"bias": bias, "mask": mask})

    d_bias = got.pop("d_bias")
    flat |= {"bias": np.tile(bias[0], (2, 1, 1, 1)), "mask": mask[:, 0].repeat(3, axis=0)}
    assert_matches_reference(backend, {name: x.reshape(6, *x.shape[2:]) for name, x in got.items()}, flat)
    per_example = check(backend, flat)["d_bias"].reshape(2, 3, 1, 20, 20)
    np.testing.assert_allclose(d_bias, per_example.sum(axis=0, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(("policy", "forward_calls"), [(None, 2), (jax_attn.remat_policy, 1)], ids=["plain", "policy"])
def test_checkpoint(backend, policy, forward_calls):
    def rematerialised(query, key, value, **options):
        return jax.checkpoint(functools.partial(attend, **options), policy=policy)(query, key, value)

    inputs = make_inputs(queries=20, dtype=BF16)
    assert_matches_reference(backend, run(inputs, function=rematerialised), inputs)
    if backend.implementation != "xla":
        step = jax.value_and_grad(lambda query: rematerialised(query, query, query).sum())
        assert str(jax.make_jaxpr(step)(inputs["query"])).count("= jax_attn[") == forward_calls + 1


def test_gradient_through_scan(backend):
    def scanned(query, key, value, **options):
        return jax.lax.scan(lambda _, example: (None, attend(*example, **options)), None, (query, key, value))[1]

    inputs = make_inputs(3, 20, dtype=BF16)
    assert_matches_reference(backend, run(inputs, function=scanned), inputs)
