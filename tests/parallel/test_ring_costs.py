"""What a ring costs each device: its memory, the blocks that it computes, and when it may communicate."""

import functools
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Literal

import jax_attn
from jax_attn._core import primitive
from jax_attn._parallel.ring.passes import Ring
from jax_attn._parallel.ring.schedule import Shard
from jax_attn._problem.masks import KEY_LENGTHS, KEY_SEGMENTS, QUERY_LENGTHS, QUERY_SEGMENTS, Left, Right
from jax_attn._problem.operands import KEY, QUERY
from jax_attn._problem.positions import OFFSETS
from support.meshes import EXPLICIT, make_mesh, sweep
from support.rings import equations

SEQUENCE = jax.P(None, "ring")


def ring_of(devices, **options):
    ring = functools.partial(jax_attn.ring_attention, axis_name="ring", **options)
    return jax.shard_map(ring, mesh=make_mesh(EXPLICIT, ring=devices), in_specs=SEQUENCE, out_specs=SEQUENCE)


def training_step(attend):
    return jax.jit(jax.grad(lambda *x: jnp.square(attend(*x).astype(jnp.float32)).sum(), (0, 1, 2)))


def sharded_like(shape, dtype, devices):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(make_mesh(EXPLICIT, ring=devices), SEQUENCE))


@pytest.mark.parametrize(
    ("dtype", "zigzag"),
    [
        ("float32", False),
        pytest.param("bfloat16", True, marks=sweep),
    ],
)
def test_32k_tokens_take_a_quarter_of_one_devices_temporaries(dtype, zigzag):
    def temporaries(attend, x):
        return training_step(attend).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    shape = (1, 32768, 8, 64)
    alone = temporaries(
        functools.partial(jax_attn.dot_product_attention, is_causal=True), jax.ShapeDtypeStruct(shape, dtype)
    )
    with jax.set_mesh(make_mesh(EXPLICIT, ring=8)):
        assert temporaries(ring_of(8, is_causal=True, zigzag=zigzag), sharded_like(shape, dtype, 8)) <= alone / 4


def test_keys_that_vmap_shares_have_one_gradient():
    def temporaries(attend, query):
        keys = sharded_like((1, 4096, 8, 64), jnp.float32, 4)
        mapped = jax.shard_map(attend, in_specs=SEQUENCE, out_specs=SEQUENCE)
        return training_step(mapped).lower(query, keys, keys).compile().memory_analysis().temp_size_in_bytes

    ring, query = (
        functools.partial(jax_attn.ring_attention, axis_name="ring"),
        sharded_like((64, 4, 8, 64), "float32", 4),
    )
    with jax.set_mesh(make_mesh(EXPLICIT, ring=4)):
        under_vmap = temporaries(
            lambda query, *keys: jax.vmap(lambda one: ring(one, *(x[0] for x in keys)))(query), query
        )
        assert under_vmap <= 2 * temporaries(ring, query)


@pytest.fixture
def blocks(monkeypatch):
    """For each pass and device, the [queries, keys] visibility of every block that a kernel was given."""
    seen = {"forward": defaultdict(list), "backward": defaultdict(list)}

    def record(name, config, device, arrays):
        i, j = np.ogrid[: arrays[QUERY].shape[1], : arrays[KEY].shape[1]]
        position = i + np.asarray(arrays.get(OFFSETS, 0), np.int64)
        visible = (i < arrays.get(QUERY_LENGTHS, i.size)) & (j < arrays.get(KEY_LENGTHS, j.size))
        visible &= j <= position + (config.find(Right) or Right()).side
        visible &= j >= position - (config.find(Left) or Left()).side
        if QUERY_SEGMENTS in arrays:
            visible &= arrays[KEY_SEGMENTS] == arrays[QUERY_SEGMENTS].T
        if visible.size:
            seen[name][int(device)].append(np.asarray(visible))

    def spy(config, pass_, arrays, run=primitive.run):
        jax.debug.callback(
            lambda *x: record(pass_.name, config, *jax.tree.map(np.asarray, x)), jax.lax.axis_index("ring"), arrays
        )
        return run(config, pass_, arrays)

    monkeypatch.setattr(primitive, "run", spy)
    return seen


def run_step(devices, length, ids=None, **options):
    def attend(*arrays):
        own = ids if ids is None else jnp.asarray(ids).reshape(devices, 1, -1)[jax.lax.axis_index("ring")]
        return jax_attn.ring_attention(*arrays, axis_name="ring", query_segment_ids=own, **options)

    with jax.set_mesh(make_mesh(EXPLICIT, ring=devices)):
        x = jax.device_put(np.zeros((1, length, 1, 8), np.float32), SEQUENCE)
        jax.block_until_ready(training_step(jax.shard_map(attend, in_specs=SEQUENCE, out_specs=SEQUENCE))(x, x, x))
    jax.effects_barrier()


@pytest.mark.parametrize(
    ("zigzag", "tiles"), [(True, [66] * 8), pytest.param(False, [10 + 16 * device for device in range(8)], marks=sweep)]
)
def test_visible_tiles_on_each_device(blocks, zigzag, tiles):
    """The 32 x 32 tiles of a causal mask, of which 528 have something to see."""
    run_step(8, 32 * 16, is_causal=True, zigzag=zigzag)
    for by_device in blocks.values():
        found = [np.array(by_device[device]) for device in range(8)]
        assert all(visible.any(axis=(1, 2)).all() for visible in found), "no masked block is computed"
        assert [x.reshape(len(x), -1, 16, x.shape[2] // 16, 16).any(axis=(2, 4)).sum() for x in found] == tiles


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({"ids": np.repeat([3, 1, 2], [8, 12, 12])}, 8**2 + 2 * 12**2),
        pytest.param({"query_seq_lengths": 12, "key_value_seq_lengths": 21}, 12 * 21, marks=sweep),
        pytest.param({"local_window_size": (4, 0), "query_offset": 4}, 28 * 5 + 10, marks=sweep),
    ],
    ids=["segments", "lengths", "window"],
)
def test_masked_blocks_are_skipped(blocks, options, scores):
    run_step(4, 32, chunk_size=4, **options)
    for by_device in blocks.values():
        counts = [visible.sum() for found in by_device.values() for visible in found]
        assert min(counts) > 0
        assert sum(counts) == scores


def test_transfers_and_kernels_do_not_wait_for_each_other(monkeypatch):
    """In the loop over the steps of either pass, neither takes what the other makes."""
    passes, run = {}, Ring.__call__

    def recorded(ring, config, pass_, arrays):
        passes[pass_] = jax.make_jaxpr(lambda arrays: run(ring, config, pass_, arrays))(arrays)
        return run(ring, config, pass_, arrays)

    monkeypatch.setattr(Ring, "__call__", recorded)
    x = sharded_like((1, 64, 1, 8), jnp.float32, 8)
    with jax.set_mesh(make_mesh(EXPLICIT, ring=8)):
        jax.jit(training_step(ring_of(8, is_causal=True))).lower(x, x, x)
    transfers = []
    for loop in (loop for each in passes.values() for loop in equations(each.jaxpr, "scan")):
        follows = defaultdict(set)
        for equation in loop.params["jaxpr"].jaxpr.eqns:
            inner = equation.params.get("jaxpr")
            kinds = {"kernel"} if inner and any(equations(inner.jaxpr, "jax_attn")) else {equation.primitive.name}
            kinds = kinds.union(*(follows[x] for x in equation.invars if not isinstance(x, Literal)))
            follows |= dict.fromkeys(equation.outvars, kinds)
            if inner or equation.primitive.name == "ppermute":
                assert not {"kernel", "ppermute"} <= kinds
        assert any("kernel" in kinds for kinds in follows.values())
        transfers.append(len(list(equations(loop.params["jaxpr"].jaxpr, "ppermute"))))
    assert transfers == [2, 4], "keys and values; then their gradients too"


@pytest.mark.parametrize(
    ("length", "chunk_size", "zigzag", "chunk"),
    [
        (100, None, False, 100),
        (100, None, True, 50),
        (1024, None, False, 256),
        (32768, None, True, 2048),
        (1000, 256, False, 250),
        (1021, 256, False, 1021),
    ],
)
def test_chunks_divide_the_shard(length, chunk_size, zigzag, chunk):
    assert Shard.create(length, chunk_size, 8, zigzag).chunk == chunk


@pytest.mark.interface
def test_lowering_for_cuda_without_a_gpu():
    mesh = jax.sharding.AbstractMesh((8,), ("ring",), (EXPLICIT,))
    x = jax.ShapeDtypeStruct((1, 65536, 8, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, SEQUENCE))
    ring = functools.partial(jax_attn.ring_attention, axis_name="ring", is_causal=True, zigzag=True, chunk_size=8192)
    with jax_attn.use_implementation(None, arch="sm_90"), jax.sharding.use_abstract_mesh(mesh):
        step = training_step(jax.shard_map(ring, in_specs=SEQUENCE, out_specs=SEQUENCE))
        text = step.trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @jax_attn_cuda" in text
    assert all("x0x" in line for line in text.splitlines() if "dot_general" in line), "only the start, with no keys"
    assert "all_gather" not in text
