"""`ring_attention` gives one device's results, with every option and under every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import dot_product_attention, ring_attention
from jax_attn._problem.passes import FORWARD
from support import harness
from support.accuracy import slopes_may_miss
from support.layouts import BATCH_MAJOR, HEADS_FIRST, LAYOUTS, TIME_MAJOR
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_trees_same,
    every_option,
    every_option_by_positions,
    gradients,
    make_mesh,
    placed,
    plain,
    sweep,
)
from support.rings import RING, check_ring, equations, run_ring

DENSE = ("bias", "mask")
SEQUENCE = jax.P(None, "ring")


@pytest.mark.parametrize(
    ("zigzag", "layout", "chunk_size"),
    [
        (False, BATCH_MAJOR, None),
        (True, TIME_MAJOR, 2),
        pytest.param(False, HEADS_FIRST, 2, marks=sweep),
        pytest.param(True, BATCH_MAJOR, None, marks=sweep),
        pytest.param(False, TIME_MAJOR, 1, marks=sweep),
    ],
)
@pytest.mark.slow
def test_every_option(zigzag, layout, chunk_size):
    inputs = every_option(queries=32, keys=48, key_heads=2, without=DENSE)
    program = check_ring(inputs, make_mesh(EXPLICIT, ring=8), zigzag=zigzag, layout=layout, chunk_size=chunk_size)
    assert program.collectives.keys() == {"collective-permute", "all-reduce"}
    assert set(program.collectives["all-reduce"]) <= {(1,), (1, 4)}, "only the sinks' and the scale's gradients"


@pytest.mark.parametrize(
    ("zigzag", "layout"),
    [(True, BATCH_MAJOR), (True, HEADS_FIRST), pytest.param(False, TIME_MAJOR, marks=sweep)],
    ids=str,
)
@pytest.mark.slow
def test_positions_a_traced_window_shared_keys_and_the_largest_scores(zigzag, layout):
    inputs = every_option_by_positions(2, 16, 24, without=("bias", "mask"))
    check_ring(inputs, zigzag=zigzag, layout=layout, chunk_size=2)


@sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_options(seed):
    rng = np.random.default_rng(seed)
    devices, zigzag = (1, 2, 3, 5, 8, 4)[seed % 6], bool(seed // 6)
    queries, keys = 2 * devices * rng.integers(1, 5, 2)
    inputs = every_option(2, int(queries), int(keys), 2, 1, without=DENSE)
    inputs["local_window_size"] = tuple(rng.choice([None, 0, 1, 5, 2**31 - 1], 2))
    inputs["query_seq_lengths"], inputs["key_value_seq_lengths"] = rng.integers(0, [[queries + 2], [keys + 2]], (2, 2))
    groups = [[name] for name in inputs if not name.startswith(("d_", "dropout")) and "segment" not in name][3:]
    groups += [["query_segment_ids", "key_value_segment_ids"], ["dropout_rate", "dropout_rng"], ["d_log_sum_exp"]]
    dropped = {name for group in groups if rng.random() < 0.5 for name in group}
    inputs = {name: x for name, x in inputs.items() if name not in dropped}
    mesh = make_mesh(EXPLICIT, ring=devices)
    with slopes_may_miss(seed == 2):
        check_ring(inputs, mesh, zigzag=zigzag, chunk_size=int(rng.integers(1, 9)), layout=LAYOUTS[rng.integers(3)])


@pytest.mark.parametrize(
    ("window", "zigzag", "hops"),
    [
        ((4, 0), False, {1, 7}),
        ((3, 3), True, {1, 2, 6, 7}),
        pytest.param((5, 1), False, {1, 6, 7}, marks=sweep),
        pytest.param((0, 0), True, set(), marks=sweep),
    ],
)
@pytest.mark.slow
def test_a_narrow_window_uses_part_of_the_ring(window, zigzag, hops):
    """Keys visit only the devices within reach, and their gradients then go straight home."""
    program = check_ring(plain(1, 32, heads=1, local_window_size=window), make_mesh(AUTO, ring=8), zigzag=zigzag)
    assert program.hops == hops


@pytest.mark.parametrize(
    ("inputs", "how"),
    [
        (every_option(queries=16, keys=16, without=DENSE), {"zigzag": True, "layout": TIME_MAJOR}),
        (plain(1, 32, heads=1, local_window_size=(5, 2)), {}),
        pytest.param(plain(1, 12, heads=1, is_causal=True), {}, marks=sweep),
        pytest.param(plain(1, 32, heads=1, local_window_size=(0, 3)), {"chunk_size": 2}, marks=sweep),
        pytest.param(plain(1, 32, heads=1, local_window_size=0), {}, marks=sweep),
        pytest.param(every_option_by_positions(queries=16, keys=16, without=DENSE), {"chunk_size": 2}, marks=sweep),
        pytest.param(
            plain(2, 16, is_causal=True),
            {"mesh": make_mesh(AUTO, data=2, ring=4), "split": RING | {"b": "data"}, "manual": ["ring"]},
            marks=sweep,
        ),
    ],
    ids=["every option", "two trips", "odd shards", "only ahead", "no trip", "positions", "an axis left to jit"],
)
@pytest.mark.slow
def test_the_schedule_for_gpus_gives_the_same_results(monkeypatch, inputs, how):
    """With static loops, joined transfers, and a device's own block in parts; here on the CPU kernels."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "all-gather" not in check_ring(inputs, **how).text


@pytest.mark.parametrize("axes", [("b", "a"), pytest.param(("a", "b"), marks=sweep)])
@pytest.mark.interface
def test_ring_over_two_mesh_axes(axes):
    check_ring(plain(1, 16, is_causal=True), make_mesh(EXPLICIT, a=2, b=4), {"t": axes, "s": axes})


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.slow
def test_other_axes_may_be_left_to_jit(kind):
    inputs = every_option(queries=16, keys=16, key_heads=1, without=DENSE)
    mesh, split = make_mesh(kind, data=2, ring=2, model=2), RING | {"b": "data", "n": "model"}
    program = check_ring(inputs, mesh, split, manual=["ring"], zigzag=True)
    program.assert_kernels_get((2, 4, 2, 8), (2, 4, 1, 8))


def test_segment_ids_too_wide_for_int32():
    """Each shard has other ids, so labels that it chose by itself would not match the others'."""
    ids = np.array([[0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 0, 3, 1, 4, 4, 4]]) << 40
    with jax.enable_x64():
        check_ring(plain(1, 16, query_segment_ids=ids))


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        (harness.Backend("cpu"), jnp.bfloat16),
        (harness.SM80, jnp.bfloat16),
        pytest.param(harness.Backend("cpu"), jnp.float16, marks=sweep),
        pytest.param(harness.Backend("xla"), jnp.bfloat16, marks=sweep),
    ],
    ids=str,
)
@pytest.mark.slow
def test_accuracy_in_16_bits(backend, dtype):
    inputs = harness.make_inputs(1, 128, heads=2, key_heads=1, dim=32, value_dim=16, dtype=dtype) | {"is_causal": True}
    with backend.active():
        got, _ = run_ring(inputs, zigzag=True)
    assert got["output"].dtype == got["d_key"].dtype == dtype
    harness.assert_matches_reference(backend, got, inputs)


@pytest.mark.slow
def test_many_parts_are_summed_in_float32():
    """Every weight is 1/512, and every part of the output and of dV too small to move a bfloat16 total."""
    zeros, value = np.zeros((1, 512, 1, 8), jnp.bfloat16), np.zeros((1, 512, 1, 8), jnp.bfloat16)
    value[:, 256:] = 2
    got, _ = run_ring({"query": zeros, "key": zeros, "value": value, "d_output": zeros + 1}, chunk_size=1)
    np.testing.assert_array_equal(got["output"], zeros + 1)
    np.testing.assert_array_equal(got["d_value"], zeros + 1)


@pytest.mark.parametrize("sizes", [(2, 8, 0), pytest.param((0, 8, 8), marks=sweep)])
def test_empty_axes(sizes):
    arrays = [plain(*sizes)[name] for name in ("query", "key", "value")]
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0), "is_causal": True}
    with jax.set_mesh(make_mesh(AUTO, ring=4)):
        ring = jax.shard_map(on_ring(**options), in_specs=SEQUENCE, out_specs=SEQUENCE)
        got = jax.jit(lambda *x: (ring(*x), gradients(ring)(*x)))(*arrays)
    assert_trees_same(got, (np.zeros_like(arrays[0]), [np.zeros_like(x) for x in arrays]))


@pytest.mark.parametrize(
    "name",
    ["key_value_seq_lengths", *(pytest.param(name, marks=sweep) for name in ("query_seq_lengths", "query_offset"))],
)
def test_an_example_whose_devices_disagree_on_a_length_gives_nan(name):
    """As when each device counts the tokens of its own shard. Equal numbers are right, whatever their type says."""
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 8, 1, 8), np.float32)
    by_device = np.array([[5, 5], [4, 1]])

    def attend(query, key, value, own):
        return on_ring(is_causal=True, return_residual=True, **{name: own[:, 0]})(query, key, value)

    ring = jax.shard_map(attend, mesh=make_mesh(AUTO, ring=2), in_specs=SEQUENCE, out_specs=SEQUENCE)
    got = jax.device_get(jax.jit(ring)(query, key, value, by_device))
    expected = dot_product_attention(query, key, value, is_causal=True, return_residual=True, **{name: 5})
    assert_trees_same([x[0] for x in got], [x[0] for x in expected])
    assert all(np.isnan(x[1]).all() for x in got)


def on_ring(**options):
    return functools.partial(ring_attention, **{"axis_name": "ring"} | options)


def layers(attend):
    return lambda x, *rest: jax.lax.scan(lambda x, _: (jax.checkpoint(attend)(x, *rest), None), x, length=2)[0]


def over_lengths(attend):
    def mapped(*arrays):
        return jax.vmap(lambda length: attend(*arrays, key_value_seq_lengths=length))(jnp.array([3, 14])).sum(axis=0)

    return mapped


def unbatched(attend):
    return lambda *arrays: attend(*(x[0] for x in arrays))[None]


@pytest.mark.parametrize(
    ("transform", "check_vma"),
    [
        (layers, True),
        (over_lengths, True),
        pytest.param(layers, False, marks=sweep),
        pytest.param(unbatched, True, marks=sweep),
    ],
)
@pytest.mark.slow
def test_transformations(transform, check_vma):
    arrays = np.random.default_rng(0).standard_normal((3, 2, 16, 2, 8), np.float32)
    mesh, function = make_mesh(EXPLICIT, ring=4), transform(on_ring(is_causal=True, chunk_size=2))
    with jax.set_mesh(mesh):
        ring = jax.shard_map(function, in_specs=SEQUENCE, out_specs=SEQUENCE, check_vma=check_vma)
        got = jax.jit(gradients(ring))(*placed(mesh, SEQUENCE, *arrays))
    whole = transform(functools.partial(dot_product_attention, is_causal=True))
    assert_trees_same(got, jax.jit(gradients(whole))(*arrays))


@sweep
def test_eager_call_and_one_gradient():
    query, key, value = np.random.default_rng(0).standard_normal((3, 1, 8, 1, 8), np.float32)
    mesh = make_mesh(AUTO, ring=2)
    ring = jax.shard_map(on_ring(is_causal=True), mesh=mesh, in_specs=SEQUENCE, out_specs=SEQUENCE)
    got, expected = (
        jax.value_and_grad(lambda key, attend: jnp.sin(attend(query, key, value)).sum())(key, attend)
        for attend in (ring, functools.partial(dot_product_attention, is_causal=True))
    )
    assert_trees_same(got, expected)


@pytest.mark.interface
def test_remat_policy_spares_the_forward_ring():
    def forward_calls(policy):
        ring = jax.checkpoint(lambda *x: jnp.sin(on_ring()(*x)), policy=policy)
        ring = jax.shard_map(ring, mesh=make_mesh(AUTO, ring=1), in_specs=SEQUENCE, out_specs=SEQUENCE)
        step = jax.make_jaxpr(jax.value_and_grad(lambda x: ring(x, x, x).sum()))
        calls = equations(step(np.zeros((1, 8, 1, 8), np.float32)).jaxpr, "jax_attn")
        return sum(call.params["signature"].pass_ == FORWARD for call in calls)

    assert forward_calls(None) == 2 * forward_calls(jax_attn.remat_policy) > 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis_name": "rings"}, ValueError, r"`axis_name` .* here \('ring',\); got 'rings'"),
        ({"axis_name": ("ring", "ring")}, ValueError, "distinct axes"),
        ({"zigzag": True}, ValueError, "two equal halves, but this one has 3 queries"),
        ({"zigzag": "yes"}, TypeError, "`zigzag` must be True or False"),
        ({"chunk_size": 0}, ValueError, "`chunk_size` must be at least 1"),
        ({"mask": True}, TypeError, "takes no `mask`"),
        ({"causal": True}, TypeError, "Unknown argument `causal`.*is_causal"),
        ({"query_segment_ids": np.zeros((1, 12), int)}, ValueError, r"`query_segment_ids` .* \(1, 3\), got \(1, 12\)"),
    ],
)
def test_bad_arguments(options, error, message):
    ring = jax.shard_map(on_ring(**options), mesh=make_mesh(AUTO, ring=4), in_specs=SEQUENCE, out_specs=SEQUENCE)
    with pytest.raises(error, match=message):
        jax.eval_shape(ring, *np.zeros((3, 1, 12, 1, 8), np.float32))


def test_outside_shard_map():
    with pytest.raises(ValueError, match="Outside `shard_map`, call `dot_product_attention`"):
        on_ring()(*np.zeros((3, 1, 12, 1, 8), np.float32))
