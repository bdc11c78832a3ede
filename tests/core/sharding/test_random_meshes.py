"""Random meshes, with the sequence over any axes in any order and each operand sharded its own way, against NumPy."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import jax_attn
from support import harness
from support.layouts import HEADS_FIRST, PER_POSITION, layout_of
from support.meshes import AUTO, EXPLICIT, assert_same, make_mesh, mapped, plain, run_sharded, spec_of, sweep
from support.random_cases import random_case
from support.rings import split_over

CONTEXT_METHODS = ("ring", "zigzag", "ulysses")
METHODS = (*CONTEXT_METHODS, "sharded call", "ring_attention", "ring_attention in zigzag order")
DTYPES = (jnp.bfloat16, jnp.float16)
SHAPES = [(2, 2, 2), (2, 2, 2), (2, 2, 2), (2, 4), (4, 2), (2, 1, 4), (2, 3)]


def random_mesh(rng):
    """Its axes are all Auto, all Explicit or some of each, and its devices in any order."""
    shape = SHAPES[rng.integers(len(SHAPES))]
    choices = [(AUTO,), (EXPLICIT,), (AUTO,), (EXPLICIT,), (AUTO, EXPLICIT)][rng.integers(5)]
    kinds = tuple(choices[rng.integers(len(choices))] for _ in shape)
    devices = rng.permutation(jax.devices("cpu"))[: math.prod(shape)].reshape(shape)
    return jax.sharding.Mesh(devices, tuple("xyz"[: len(shape)]), axis_types=kinds)


def random_axes(rng, mesh):
    """Some of the mesh's axes, in any order."""
    return tuple(rng.permutation(mesh.axis_names).tolist()[: min(rng.choice([1, 2, 2, 2, 3]), len(mesh.axis_names))])


def random_spec(rng, mesh, shape):
    """Each mesh axis splits any array axis that it divides, or none."""
    entries, left = [() for _ in shape], list(shape)
    for axis in rng.permutation(mesh.axis_names).tolist():
        if (at := rng.integers(len(shape) + 1)) < len(shape) and left[at] % mesh.shape[axis] == 0:
            entries[at] += (axis,)
            left[at] //= mesh.shape[axis]
    return P(*(entry or None for entry in entries))


def explicit_part(mesh, spec):
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return P(*(tuple(axis for axis in entry if axis in mesh.explicit_axes) or None for entry in entries))


def random_inputs(seed, method, devices):
    inputs, layout = random_case(seed, longest=24, multiple=2 * devices, dims=(8, 12), dtypes=DTYPES)
    if method == "ulysses":
        inputs = with_heads_repeated(inputs, devices // math.gcd(devices, inputs["query"].shape[2]))
    refused = () if method in ("ulysses", "sharded call") else ("bias", "mask")
    return {name: x for name, x in inputs.items() if name not in refused}, layout


def with_heads_repeated(inputs, times):
    """Each query head so many times, with other queries."""
    axes = {"query": 2, "d_output": 2, "d_log_sum_exp": 2, "sinks": 0, "learned": 0, "alibi_slopes": -1}
    axes |= {name: -3 for name in ("bias", "mask") if np.shape(inputs.get(name))[-3:-2] not in ((), (1,))}
    inputs = inputs | {name: inputs[name].repeat(times, axis) for name, axis in axes.items() if name in inputs}
    query = inputs["query"]
    return inputs | {"query": np.random.default_rng(0).standard_normal(query.shape).astype(query.dtype)}


def in_own_shard_map(mesh, axes, manual, zigzag, chunk_size):
    """`ring_attention` on whole arrays in their natural order, as a user would wrap it."""
    ring = functools.partial(jax_attn.ring_attention, axis_name=axes, zigzag=zigzag, chunk_size=chunk_size)
    split, devices = {"t": axes, "s": axes}, math.prod(mesh.shape[axis] for axis in axes)

    def call(**arguments):
        layout = layout_of(arguments)
        for name, x in arguments.items():
            if isinstance(x, jax.Array) and name in PER_POSITION and zigzag:
                x = jax_attn.to_zigzag(x, devices, axis=layout.length_axis(name))
            if isinstance(x, jax.Array) and x.ndim and mesh.explicit_axes:  # `shard_map` does not reshard these.
                x = jax.reshard(x, explicit_part(mesh, spec_of(name, x.shape, split, layout)))
            arguments[name] = x
        results = mapped(harness.taking_learned(ring), mesh, manual, split)(**arguments)
        axis = layout.length_axis("output")
        return *(jax_attn.from_zigzag(x, devices, axis=axis) if zigzag else x for x in results[:2]), *results[2:]

    return call


def run_each_its_own_way(inputs, mesh, function, specs, **how):
    """`specs(name, shape)` says how an argument arrives. The results are gathered, and their cotangents whole."""

    def gathered(**arguments):
        results = function(**arguments)
        return jax.reshard(results, P()) if mesh.explicit_axes else results

    def spec(name, shape, *_):
        is_whole = name in ("learned", "dropout_rng", "local_window_size") or name.startswith("d_")
        return P() if is_whole else specs(name, shape)

    return run_sharded(inputs, mesh, {}, function=gathered, spec=spec, **how)[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=sweep) for seed in range(6, 60))])
def test_random_meshes(seed):
    rng, method = np.random.default_rng(seed), METHODS[seed % len(METHODS)]
    mesh = random_mesh(rng)
    axes = random_axes(rng, mesh)
    inputs, layout = random_inputs(seed, method, math.prod(mesh.shape[axis] for axis in axes))
    if method in CONTEXT_METHODS:
        function = split_over(method, axes)
    elif method == "sharded call":
        function = harness.attention
    else:
        manual = {*axes, *(axis for axis in mesh.axis_names if rng.random() < 0.3)}
        function = in_own_shard_map(mesh, axes, manual, "zigzag" in method, int(rng.integers(1, 9)))

    def specs(name, shape):
        if method == "sharded call" and name in ("query", "key") and rng.random() < 0.6:
            return spec_of(name, shape, {"t": axes, "s": axes}, layout)
        return random_spec(rng, mesh, shape)

    print(method, "over", axes, "of", mesh)
    got = run_each_its_own_way(harness.poison_beyond_lengths(inputs), mesh, function, specs, layout=layout)
    harness.assert_matches_reference(harness.Backend("cpu"), got, inputs)


@pytest.mark.parametrize(
    ("method", "kind", "data"),
    [
        ("zigzag", AUTO, 2),
        ("ulysses", EXPLICIT, 2),
        pytest.param("ulysses", AUTO, 1, marks=pytest.mark.slow),  # A true all-to-all.
        pytest.param("zigzag", EXPLICIT, 2, marks=sweep),
        pytest.param("ulysses", AUTO, 2, marks=sweep),
        pytest.param("ring", EXPLICIT, 2, marks=sweep),
    ],
)
def test_context_axes_in_another_order_than_the_meshs(method, kind, data):
    inputs, axes = plain(1, 32, is_causal=True), ("b", "a")
    mesh = make_mesh(kind, data=data, a=2, b=2)
    got, _ = run_sharded(inputs, mesh, {"t": axes, "s": axes}, function=split_over(method, axes))
    assert_same(got, harness.run(inputs))


@pytest.mark.parametrize(("method", "kind"), [("zigzag", EXPLICIT), ("ulysses", AUTO)])
def test_context_parallelism_of_heads_first_arrays(method, kind):
    inputs, axes = plain(2, 16, is_causal=True), ("context",)
    mesh, split = make_mesh(kind, context=2, model=2), {"t": "context", "s": "context", "n": "model", "k": "model"}
    got, _ = run_sharded(inputs, mesh, split, function=split_over(method, axes), layout=HEADS_FIRST)
    assert_same(got, harness.run(inputs))


@pytest.mark.parametrize(
    ("method", "length", "kind"),
    [
        ("zigzag", 64, EXPLICIT),
        pytest.param("ring", 1024, EXPLICIT, marks=pytest.mark.slow),
        pytest.param("zigzag", 64, AUTO, marks=sweep),
    ],
)
def test_operands_are_resharded_before_devices_skip_different_blocks(method, length, kind):
    inputs, specs = plain(2, length, heads=2, is_causal=True), {"query": P("y"), "key": P(), "value": P("z")}
    mesh = make_mesh(kind, x=2, y=2, z=2)
    got = run_each_its_own_way(inputs, mesh, split_over(method, "x"), lambda name, _: specs[name])
    assert_same(got, harness.run(inputs))


@pytest.mark.slow
def test_a_bfloat16_bias_that_the_context_shares_beside_another_axis():
    inputs = plain(2, 8, heads=2, bias=np.random.default_rng(0).standard_normal((2, 1, 8, 8)).astype(jnp.bfloat16))
    split = {"b": "data", "t": "context", "s": "context"}
    got, _ = run_sharded(inputs, make_mesh(AUTO, data=2, context=2), split, function=split_over("ulysses", "context"))
    harness.assert_matches_reference(harness.Backend("cpu"), got, inputs)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=sweep) for seed in range(2, 40))])
def test_zigzag_order_on_random_meshes(seed):
    rng = np.random.default_rng(seed)
    mesh, shards, axis = random_mesh(rng), int(rng.choice([2, 3, 4, 8])), int(rng.integers(2))
    host = np.arange(48 * 48, dtype=np.float32).reshape(48, 48)
    pieces = np.split(host, 2 * shards, axis)
    expected = np.concatenate([pieces[at] for shard in range(shards) for at in (shard, -1 - shard)], axis)

    reordered = jax_attn.to_zigzag(
        jax.device_put(host, NamedSharding(mesh, random_spec(rng, mesh, host.shape))), shards, axis=axis
    )
    np.testing.assert_array_equal(reordered, expected)
    np.testing.assert_array_equal(jax_attn.from_zigzag(reordered, shards, axis=axis), host)
