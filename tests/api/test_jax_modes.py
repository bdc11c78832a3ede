"""JAX's debuggers, its dispatch, and symbolic sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support.harness import make_inputs
from support.meshes import EXPLICIT, assert_trees_same, gradients, make_mesh

pytestmark = pytest.mark.interface

attend = jax_attn.dot_product_attention
ARRAYS = tuple(make_inputs(2, 6, 8, 4, 2, 8, dtype=np.float32).values())[:3]
WAYS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "disable_jit": jax.disable_jit(),
    "grad": gradients,
    "grad of jit": lambda f: gradients(jax.jit(f)),
    "vmap": lambda f: jax.vmap(f, (0, None, None)),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
both_implementations = pytest.mark.parametrize("implementation", ["cpu", "xla"])


@every_way
@both_implementations
def test_debug_nans_raises(way, implementation):
    huge = np.full((1, 4, 1, 8), 3e20, np.float32)
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="nan"):
        way(functools.partial(attend, implementation=implementation))(huge, huge, huge)


@every_way
@both_implementations
def test_healthy_calls_with_empty_rows_alarm_no_debugger(way, implementation):
    def function(query, key, value):
        options = {"query_seq_lengths": 4, "is_causal": True, "query_offset": -1, "return_max_logit": True}
        output, largest = attend(
            jnp.broadcast_to(query, ARRAYS[0].shape), key, value, **options, implementation=implementation
        )
        return output + largest.sum()

    with jax.debug_nans(), jax.debug_infs():
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(way(function)(*ARRAYS)))


@pytest.mark.parametrize(("length", "is_dispatched"), [(2048, True), (8, False)])
def test_xla_knows_that_a_long_call_is_costly(length, is_dispatched):
    """It runs a program of under 1,000 FLOP on the calling thread, where that blocks the caller and Ctrl-C."""
    x = jax.device_put(np.zeros((1, length, 1, 8), np.float32), jax.devices("cpu")[0])
    cost = jax.jit(attend).lower(x, x, x).compile().cost_analysis()
    assert (cost["flops"] >= 1000) == is_dispatched


def assert_exports(function, specs, *arrays):
    """With the symbolic sizes of `specs`, it gives what it gives for concrete ones."""
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_attn_cpu_{name}") for name in ("forward", "backward")]
    types = jax.export.symbolic_args_specs(arrays, specs)
    types = [x.update(sharding=getattr(array, "sharding", None)) for x, array in zip(types, arrays, strict=True)]
    exported = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=allowed)(*types)
    assert_trees_same(jax.jit(exported.call)(*arrays), jax.jit(function)(*arrays))


@both_implementations
@pytest.mark.parametrize("shared", [False, True], ids=["own keys", "shared keys"])
@pytest.mark.parametrize("by", ["nothing", "alignment", "positions"])
@pytest.mark.slow
def test_symbolic_sizes(implementation, shared, by):
    def function(query, key, value, lengths):
        queries, keys = (jnp.arange(x.shape[1]) for x in (query, key))
        options = {"is_causal": True, "local_window_size": (lengths[0], 0), "alibi_slopes": jax_attn.alibi_slopes(4)}
        options |= {
            "key_value_seq_lengths": lengths,
            "query_segment_ids": queries // 4,
            "key_value_segment_ids": keys // 4,
        }
        options |= {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0), "sinks": jnp.ones(4)}
        options = {
            "nothing": {},
            "alignment": options | {"causal_alignment": "bottom_right", "bias": keys / 8},
            "positions": options | {"query_positions": queries[::-1], "key_value_positions": keys},
        }[by]
        call = functools.partial(attend, **options, implementation=implementation)
        return call(query, key, value, return_max_logit=True), gradients(call)(query, key, value)

    keys = [x[:1] for x in ARRAYS[1:]] if shared else ARRAYS[1:]
    of_keys = "_, s, _, _" if shared else "b, s, _, _"
    assert_exports(function, ("b, t, _, _", of_keys, of_keys, "b"), ARRAYS[0], *keys, np.array([5, 8], np.int32))


@pytest.mark.slow
def test_symbolic_sizes_in_the_other_functions():
    def function(x):
        x = jax_attn.from_zigzag(jax_attn.to_zigzag(x, 2, axis=1), 2, axis=1)
        parts = [attend(x, key, key, return_residual=True) for key in (x, x[:, ::-1] * 2)]
        step = jax_attn.flax_attention_fn(x[:, :1], x, x, mask=x[:, None, None, :, 0, 0] > -1)
        return jax_attn.merge_attention(*zip(*parts, strict=True)), step

    assert_exports(function, ("b, 4 * t, _, _",), ARRAYS[1])


@pytest.mark.slow
def test_symbolic_sizes_as_arguments_and_as_the_head_dim():
    def function(query, key):
        queries, keys = query.shape[1], key.shape[1]
        options = {"query_offset": keys - queries, "key_value_seq_lengths": keys - 1, "local_window_size": (queries, 0)}
        return gradients(functools.partial(attend, **options))(query, key, key)

    assert_exports(function, ("b, t, _, d", "b, s, _, d"), *ARRAYS[:2])


def assert_exports_sharded(function, sizes):
    spec = jax.P(None, "ring")
    with jax.set_mesh(make_mesh(EXPLICIT, ring=2)):
        sharded = jax.shard_map(lambda x: function(x, x, x), in_specs=spec, out_specs=spec)
        assert_exports(sharded, (sizes,), jax.device_put(ARRAYS[1], spec))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="this JAX cannot refine even `zeros_like` in a `shard_map`")
def test_symbolic_sizes_in_a_shard_map():
    assert_exports_sharded(attend, "b, 2 * t, _, _")


@pytest.mark.parametrize("spec", ["b, _, _, _", "_, 2 * t, _, _"])
def test_a_ring_refuses_symbolic_sizes(spec):
    with pytest.raises(ValueError, match=r"needs concrete sizes.*one program for each shape"):
        assert_exports_sharded(functools.partial(jax_attn.ring_attention, axis_name="ring"), spec)
