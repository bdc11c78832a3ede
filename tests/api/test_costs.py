"""The FLOPs and bytes that `explain` gives, and what XLA and a profile are told of each pass."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import reference
from support.meshes import EXPLICIT, make_mesh

QUERY, KEY, VALUE = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in [(2, 70, 4, 16), (2, 90, 2, 16), (2, 90, 2, 8)])


def flops_by_counting(batch, queries, keys, options):
    return 2 * (16 + 8) * 4 * int(reference.visibility(batch, queries, keys, options)[0].sum())


@pytest.mark.parametrize("seed", range(20))
def test_flops_count_the_visible_scores(seed):
    rng = np.random.default_rng(seed)
    options = {
        "is_causal": True,
        "local_window_size": (int(rng.integers(100)), int(rng.integers(100))),
        "causal_alignment": "bottom_right",
        "query_offset": rng.integers(-80, 100, 2),
        "query_seq_lengths": rng.integers(-5, 80, 2),
        "key_value_seq_lengths": int(rng.integers(100)),
    }
    options = {name: x for name, x in options.items() if rng.random() < 0.5}
    found = jax_attn.explain(QUERY, KEY, VALUE, **options)
    forward = flops_by_counting(2, 70, 90, options)
    assert {name: cost.flops for name, cost in found.costs.items()} == {
        "forward": forward,
        "backward": forward * 8 // 3,
    }
    assert "estimated" not in str(found)


def test_flops_agree_with_what_xla_counts_for_the_definition():
    """Its softmax adds a little, and its backward pass recomputes nothing."""
    x = jax.ShapeDtypeStruct((1, 256, 2, 256), np.float32)
    attend = functools.partial(jax_attn.dot_product_attention, implementation="xla")
    counted = jax.jit(lambda *x: jax.vjp(attend, *x)[1](x[0] + attend(*x))).lower(x, x, x).compile().cost_analysis()
    assert counted["flops"] == pytest.approx(3 * jax_attn.explain(x, x, x).costs["forward"].flops, rel=0.05)


def test_packed_and_paged_sequences_count_their_own_lengths():
    lengths = {"query_seq_lengths": np.array([3, 0, 60]), "key_value_seq_lengths": np.array([20, 9, 61])}
    expected = flops_by_counting(3, 60, 61, lengths | {"is_causal": True, "causal_alignment": "bottom_right"})
    query, key, value = (x.update(shape=x.shape[1:]) for x in (QUERY, KEY, VALUE))
    packed = jax_attn.explain(
        query, key, value, cu_seqlens_q=[0, 3, 3, 63], cu_seqlens_k=[0, 20, 29, 90], is_causal=True
    )
    places = {"page_table": np.zeros((3, 1), int), "query_starts": [0, 3, 3, 63], "key_value_seq_lengths": [20, 9, 61]}
    paged = jax_attn.explain(query, KEY, VALUE, **places)
    assert packed.costs["forward"].flops == paged.costs["forward"].flops == expected
    assert paged.costs.keys() == {"forward"}


def test_what_is_not_known_is_named():
    query, key, value = (x.update(shape=(70, *x.shape[2:])) for x in (QUERY, KEY, VALUE))
    found = jax_attn.explain(query, key, value, cu_seqlens_q=jax.ShapeDtypeStruct((8,), np.int32))
    assert found.costs["forward"].flops == flops_by_counting(7, 10, 10, {})
    assert found.details[-1] == "estimated without the values of `cu_seqlens_q`"
    assert "`mask`" in jax_attn.explain(QUERY, KEY, VALUE, None, np.ones((70, 90), bool)).details[-1]


def test_bytes_count_each_array_once():
    inputs, output, statistics = 2 * (QUERY.size + KEY.size + VALUE.size), 2 * 2 * 70 * 4 * 8, 2 * 4 * 2 * 70 * 4
    costs = jax_attn.explain(QUERY, KEY, VALUE).costs
    assert (costs["forward"].bytes, costs["backward"].bytes) == (
        inputs + output + statistics,
        2 * (inputs + output) + statistics,
    )

    query, pool = (
        jax.ShapeDtypeStruct((2, 1, 4, 576), jnp.bfloat16),
        jax.ShapeDtypeStruct((999, 16, 1, 576), jnp.bfloat16),
    )
    places = {"page_table": np.zeros((2, 50), int), "key_value_seq_lengths": 800, "value_head_dim": 512}
    assert jax_attn.explain(query, pool, None, **places).costs["forward"].bytes == pytest.approx(
        2 * 800 * 576 * 2, rel=0.02
    )


def test_each_device_counts_its_share():
    sharding = jax.NamedSharding(make_mesh(EXPLICIT, data=2, context=2), jax.P("data", "context"))
    whole = jax_attn.explain(QUERY, KEY, VALUE, is_causal=True).costs["forward"]
    share = jax_attn.explain(QUERY.update(sharding=sharding), KEY, VALUE, is_causal=True).costs["forward"]
    assert share.flops == whole.flops // 4 and whole.bytes / 4 < share.bytes < whole.bytes / 2


def three_passes(x):
    def attend(x):
        return jax_attn.dot_product_attention(x, x, x, is_causal=True)

    return jax.vjp(attend, x)[1](jax.jvp(attend, (x,), (x,))[1])


@pytest.mark.interface
def test_instructions_and_scopes_name_the_pass():
    """A profile has a row for each instruction."""
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(three_passes).lower(QUERY).compile().as_text()
    calls = set(
        re.findall(r'%([a-z_]+)[.\d]* = .* custom-call\(.*op_name="[^"]*jax_attn[^"]*/(\w+)/jax_attn_cpu', text)
    )
    assert calls == {(f"jax_attn_cpu_{name}", name) for name in ("forward", "tangent", "backward")}


@pytest.mark.slow
def test_xla_is_told_the_cost_of_each_cuda_launch():
    with jax_attn.use_implementation("cuda_sm80", arch="sm_80"):
        text = jax.jit(three_passes).trace(QUERY).lower(lowering_platforms=("cuda",)).as_text()
        costs = jax_attn.explain(QUERY, QUERY, QUERY, is_causal=True).costs
    told = [json.loads(x.replace(r"\22", '"')) for x in re.findall(r'cost_estimate_json = "([^"]*)"', text)]
    assert {each["flops"] for each in told} == {cost.flops for cost in costs.values()}
    assert all(0.9 < each["bytes_accessed"] / costs["forward"].bytes < 2.2 for each in told)


def test_bytes_leave_out_the_keys_beyond_known_lengths():
    whole, part = (
        jax_attn.explain(QUERY, KEY, VALUE, key_value_seq_lengths=n).costs["forward"] for n in ([90, 90], [0, 45])
    )
    assert whole.bytes - part.bytes == 2 * (KEY.size + VALUE.size) * 3 // 4


def test_more_offsets_than_tokens_still_count():
    x = jax.ShapeDtypeStruct((5, 4, 16), np.float32)
    found = jax_attn.explain(x, x, x.update(shape=(5, 4, 8)), cu_seqlens_q=jax.ShapeDtypeStruct((99,), np.int32))
    assert found.costs["forward"].flops == flops_by_counting(5, 1, 1, {})
