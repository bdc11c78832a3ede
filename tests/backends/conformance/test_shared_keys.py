"""Keys and values of size 1 on a batch axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._core import shared_keys
from support.harness import assert_matches_reference, check, make_inputs, run
from support.layouts import BATCH_MAJOR, HEADS_FIRST, TIME_MAJOR

BF16 = jnp.bfloat16
sweep = pytest.mark.sweep


def sharing(inputs, *names):
    return inputs | {name: inputs[name][:1] for name in names or ("key", "value")}


def details(inputs):
    return str(jax_attn.explain(**{name: x for name, x in inputs.items() if name != "d_output"}))


@pytest.mark.parametrize(
    ("queries", "layout"),
    [(1, BATCH_MAJOR), (70, TIME_MAJOR), (3, HEADS_FIRST), pytest.param(20, TIME_MAJOR, marks=sweep)],
    ids=str,
)
def test_examples_that_are_otherwise_alike_count_as_heads(backend, queries, layout):
    rng = np.random.default_rng(1)
    inputs = sharing(make_inputs(3, queries, 150, heads=4, key_heads=2, dtype=BF16)) | {
        "is_causal": True,
        "causal_alignment": "bottom_right",
        "key_value_seq_lengths": 140,
        "bias": rng.standard_normal(150, np.float32),
        "sinks": rng.standard_normal(4, np.float32),
        "alibi_slopes": rng.random((3, 4), np.float32) / 8,
        "scale": np.array(0.1, np.float32),
        "dropout_rate": 0.2,
        "dropout_rng": jax.random.key(0),
        "return_max_logit": True,
    }
    assert "3 examples share keys and values" in details(inputs)
    check(backend, inputs, layout=layout)


@pytest.mark.parametrize(
    ("shared", "few_at_a_time"),
    [(("key", "value"), True), (("value",), False), (("key",), True)],
    ids=str,
)
def test_examples_that_differ_read_them_in_place(backend, shared, few_at_a_time, monkeypatch):
    monkeypatch.setattr(shared_keys, "_SMALL", 0 if few_at_a_time else 2**21)
    inputs = sharing(make_inputs(4, 70, 140, dtype=BF16), *shared) | {
        "key_value_seq_lengths": np.array([130, 5, 64, 99], np.int32),
        "bias": np.random.default_rng(1).standard_normal((2, 70, 140), np.float32),
    }
    assert "in place" in details(inputs)
    check(backend, inputs, layout=TIME_MAJOR if few_at_a_time else BATCH_MAJOR)


def test_nan_reaches_only_the_examples_whose_length_covers_it(backend):
    inputs = sharing(make_inputs(2, 3, 20, dtype=BF16)) | {"key_value_seq_lengths": np.array([10, 20], np.int32)}
    inputs["value"][0, 15] = np.nan
    got = run(inputs)
    assert np.isfinite(got["output"][0]).all() and np.isfinite(got["d_query"][0]).all()
    assert np.isnan(got["output"][1]).all()


@pytest.mark.parametrize(
    "lengths",
    [20, np.array([[20], [7]], np.int32), np.arange(14, 20, dtype=np.int32).reshape(2, 3)],
    ids=["alike", "alike within a group", "all different"],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_one_of_two_batch_axes(backend, axis, lengths):
    flat = make_inputs(6, 5, 20, dtype=BF16)
    inputs = {name: x.reshape(2, 3, *x.shape[1:]) for name, x in flat.items()}
    inputs |= {name: inputs[name].take([0], axis) for name in ("key", "value")}
    got = run(inputs | {"key_value_seq_lengths": lengths})

    lengths = np.broadcast_to(lengths, (2, 3))
    for group in range(inputs["key"].shape[1 - axis]):
        own, expected = ({name: x.take(group, 1 - axis) for name, x in arrays.items()} for arrays in (got, inputs))
        assert_matches_reference(backend, own, expected | {"key_value_seq_lengths": lengths.take(group, 1 - axis)})


def test_under_vmap_a_gradient_is_summed_outside_it_and_each_examples_own_inside(backend):
    inputs = sharing(make_inputs(3, 5, 20, dtype=BF16))

    def mapped(query, key, value, **options):
        return jax.vmap(lambda query: jax_attn.dot_product_attention(query, key[0], value[0], **options))(query)

    assert_matches_reference(backend, run(inputs, function=mapped), inputs)

    def gradients(query, d_output):
        pull_back = jax.vjp(jax_attn.dot_product_attention, query, inputs["key"][0], inputs["value"][0])[1]
        return dict(zip(("d_query", "d_key", "d_value"), pull_back(d_output), strict=True))

    each = jax.jit(jax.vmap(gradients))(inputs["query"], inputs["d_output"])
    assert_matches_reference(
        backend, each, inputs | {name: inputs[name].repeat(3, axis=0) for name in ("key", "value")}
    )
