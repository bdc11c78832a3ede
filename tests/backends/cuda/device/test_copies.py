"""XLA's GPU compiler puts no stray copy of a large operand around the kernels. These programs are only compiled."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_attn
from support.cuda.programs import PROGRAMS, attention, backward, forward
from support.layouts import LAYOUTS

_RESULT = re.compile(r"^\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\(", re.MULTILINE)
_MOVES_NOTHING = ("parameter", "tuple", "get-tuple-element", "bitcast", "while")


def large_results(function, arrays, *, donate=()):
    """The name of each instruction, other than our kernels, that writes as much as a device's share of the values."""
    least = math.prod(arrays["value"].sharding.shard_shape(arrays["value"].shape))
    text = jax.jit(function, donate_argnums=donate).lower(arrays).compile().as_text()
    assert "jax_attn_cuda_launch" in text
    unfused = "\n".join(part for part in text.split("\n\n") if not re.match(r"\s*%(fused|wrapped)", part))
    return [
        name
        for name, types, operation in _RESULT.findall(unfused)
        if operation not in _MOVES_NOTHING and not name.startswith("jax_attn")
        if any(math.prod(map(int, dims.split(","))) >= least for dims in re.findall(r"\[([\d,]+)\]", types))
    ]


def types(devices, spec, query, key, value):
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), spec)
    shapes = {"query": query, "key": key, "value": value, "d_output": (*query[:-1], value[-1])}
    return {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for name, shape in shapes.items()}


@pytest.mark.parametrize("is_padded", [False, True], ids=["dense", "padded"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_training_with_grouped_heads_and_a_narrower_value(backend, devices, layout, is_padded):
    shapes = (layout.reorder("query", (16, 4096, *sizes)) for sizes in ((16, 192), (4, 192), (4, 128)))
    arrays = types(devices, P(*layout.reorder("query", ("x", None, None))), *shapes)
    options = layout.keywords | ({"query_seq_lengths": np.arange(16, dtype=np.int32) * 256} if is_padded else {})
    (only,) = large_results(functools.partial(backward, attention=functools.partial(attention, **options)), arrays)
    # It rounds dQ's float32 sums, and undoes their fragment order. As a tiled transpose it would take far longer.
    assert only.startswith("loop_")


def test_inference(backend, devices):
    assert large_results(forward, types(devices, P("x"), *[(4, 4096, 16, 64)] * 3)) == []


def test_a_decoding_step_updates_its_cache_in_place(devices):
    def step(arrays):
        position, new = arrays["position"], arrays["query"][:, :, :4]
        key, value = (jax.lax.dynamic_update_slice_in_dim(arrays[name], new, position, 1) for name in ("key", "value"))
        output = attention(
            arrays["query"], key, value, key_value_seq_lengths=position + 1, causal_alignment="bottom_right"
        )
        return {"query": output, "key": key, "value": value, "position": position + 1}

    arrays = types(devices, P("x"), (4, 1, 16, 64), *[(4, 8192, 4, 64)] * 2)
    arrays["position"] = arrays.pop("d_output").update(shape=(), dtype=jnp.int32, sharding=None)
    written = large_results(step, arrays, donate=0)
    assert len(written) == 2 and all("dynamic_update_slice" in name for name in written), written


def test_a_ring_copies_no_shard(backend, devices):
    """It may copy a chunk, which is sent while the kernels read it. Its totals are whole shards, updated in place."""
    with PROGRAMS["ring"].mesh(devices):
        written = large_results(PROGRAMS["ring"].function, types(devices, P(None, "x"), *[(1, 2**17, 8, 64)] * 3))
    assert written and not [name for name in written if re.search("copy|transpose|gather", name)]


def test_a_copy_would_be_seen(gpus):
    def heads_first(arrays):
        return jax_attn.dot_product_attention(*(arrays[name].swapaxes(1, 2) for name in ("query", "key", "value")))

    assert large_results(heads_first, types(gpus[:1], P(), *[(4, 16, 4096, 64)] * 3))


def test_latent_values_are_never_sliced_from_the_keys(devices):
    def attend(arrays):
        return jax_attn.sparse_attention(arrays["query"], arrays["key"], None, arrays["indices"], value_head_dim=512)

    arrays = types(devices, P("x"), (4, 2, 16, 576), (4, 8192, 1, 576), (4, 8192, 1, 512))
    arrays["indices"] = arrays.pop("d_output").update(shape=(4, 2, 1, 64), dtype=jnp.int32)
    assert large_results(attend, arrays) == []
