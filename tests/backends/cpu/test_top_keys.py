"""The CPU kernels of `top_keys`: every build, the running selection, and the division of their work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cpu import backend as cpu
from jax_attn._extension import native
from support import ranking
from support.layouts import BATCH_MAJOR
from support.ranking import every_mask, ranking_inputs, with_cotangent, with_nan_where_unseen, with_normal_values

sweep = pytest.mark.sweep


def in_every_build_and_on_threads(run, threads=(1, 64)):
    for variant in native.cpu.runnable_variants():
        native.cpu.prefer_variant(variant)
        for count in threads:
            native.cpu.assume_threads(count)
            yield run()


def check_everywhere(inputs, layout=BATCH_MAJOR, function=jax_attn.top_keys):
    wanted = ranking.expected(inputs)
    for got in in_every_build_and_on_threads(ranking.compiled(inputs, layout, function)):
        ranking.assert_equal(got, wanted)


@pytest.mark.parametrize("seed", [100, 101, *(pytest.param(seed, marks=sweep) for seed in range(102, 160))])
def test_random_rankings_in_every_build(seed):
    inputs, layout = ranking.random_ranking_case(seed)
    check_everywhere(with_cotangent(with_nan_where_unseen(inputs)), layout)


@pytest.mark.parametrize(
    "inputs",
    [
        ranking_inputs(1, 5, 300, 70, dim=19, dtype=jnp.bfloat16, count=150),
        ranking_inputs(2, 150, 200, 6, 2, dim=130, dtype=jnp.bfloat16, relu=False, block_size=3),
        ranking_inputs(2, 2, 9000, 2, dim=40, dtype=jnp.bfloat16, count=100),
        ranking_inputs(1, 1, 9000, 16, dim=40, dtype=np.float16, count=7, block_size=100),
    ],
    ids=["more heads than a tile", "summed queries", "streamed and split", "split between blocks"],
)
def test_each_path_of_the_ranking(inputs):
    check_everywhere(with_cotangent(with_nan_where_unseen(inputs | every_mask(inputs))))


@pytest.mark.parametrize(
    ("kind", "stored", "sizes"),
    [
        ("paged", "int8", {"keys": 9000, "heads": 2, "dtype": jnp.bfloat16}),
        ("paged", "float8_e4m3fn", {"layers": 3, "queries": 70, "heads": 6, "key_heads": 2}),
        pytest.param("dense", "int8", {"layers": 2, "keys": 9000, "heads": 64, "dtype": jnp.bfloat16}, marks=sweep),
        pytest.param("paged", "bfloat16", {"keys": 9000, "heads": 16, "dim": 130}, marks=sweep),
        pytest.param("paged", "float32", {"heads": 3, "key_heads": 3, "dim": 7}, marks=sweep),
    ],
    ids=str,
)
def test_a_cache_is_ranked_as_it_is_stored(kind, stored, sizes):
    inputs, from_a_cache = ranking.cached_case(kind, stored, **sizes)
    check_everywhere(inputs, BATCH_MAJOR, from_a_cache)


@pytest.mark.parametrize(
    ("count", "block_size"), [(1, 1), (100, 1), (9, 24), (15, 200), pytest.param(3000, 1, marks=sweep)]
)
def test_the_selection_is_exact_in_any_order_of_scores(count, block_size):
    """The keys' first feature is the score. The others make the call long enough for its keys to be split."""
    rng, ramp = np.random.default_rng(0), np.arange(4000, dtype=np.float32)
    any_bits = rng.integers(2**32, size=ramp.shape, dtype=np.uint32).view(np.float32)
    any_bits[any_bits.view(np.uint32) & 0x7F800000 == 0] = 0  # The kernels flush denormal numbers.
    any_bits[np.isnan(any_bits)] = np.nan
    steps_above_one = np.int32([rng.integers(400, size=ramp.shape), ramp // 1100])
    neighbours = (steps_above_one + 0x3F800000).view(np.float32)
    orders = [ramp, -ramp, ramp * 0, ramp // 300, ramp % 67, ramp * np.nan, any_bits, *neighbours, -neighbours[0]]
    key = np.zeros((len(orders), len(ramp), 1, 64), np.float32)
    key[..., 0, 0] = orders
    check_everywhere({"query": np.ones_like(key[:, :1]), "key": key, "count": count, "block_size": block_size})


def test_a_negative_score_that_underflows_ties_with_zero():
    query, key = np.ones((1, 1, 1, 1), np.float32), np.float32([-1e-30, 0, -1e-30, 0]).reshape(1, -1, 1, 1)
    run = ranking.compiled({"query": query, "key": key, "weights": query[0] * np.float32(1e-30), "count": 4})
    for got in in_every_build_and_on_threads(run):
        assert got["indices"].ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("relu", [True, pytest.param(False, marks=sweep)])
def test_ranking_tangents(relu):
    """The scores are bilinear but for the gates, so along the inputs themselves their tangent is twice the scores."""
    inputs = ranking_inputs(2, 9, 200, 6, 2, dim=19, dtype=jnp.bfloat16, relu=relu, count=150)
    inputs = with_nan_where_unseen(inputs | {"key_value_seq_lengths": np.array([200, 70])})
    wanted = ranking.expected(inputs)
    point = {name: inputs.pop(name) for name in ("query", "key")}
    run = jax.jit(lambda x: jax.jvp(lambda x: jax_attn.top_keys(**x, **inputs)[1], (x,), (x,))[1])
    for tangent in in_every_build_and_on_threads(lambda: run(point)):
        np.testing.assert_array_equal(tangent, np.where(wanted["indices"] < 0, 0, 2 * wanted["scores"]))


def test_long_packed_documents():
    ids = np.repeat([3, 1, 2], [500, 37, 563])[None].astype(np.int32)
    check_everywhere(ranking_inputs(1, 1100, 1100, 2, dim=8, count=5, query_segment_ids=ids))


@pytest.mark.parametrize("relu", [True, pytest.param(False, marks=sweep)])
def test_no_bit_of_a_ranking_depends_on_the_threads(relu):
    inputs = with_normal_values(ranking_inputs(1, 150, 3000, 8, 2, dim=72, relu=relu, count=200))
    inputs["d_scores"] = np.random.default_rng(0).standard_normal((1, 150, 2, 200), np.float32)
    run, results = ranking.compiled(inputs), set()
    for threads in (1, 2, 7, 64):
        native.cpu.assume_threads(threads)
        results.add(b"".join(x.tobytes() for x in run().values()))
    assert len(results) == 1


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_decoding_step_ranks_as_the_prefill_does(dtype):
    inputs = with_normal_values(ranking_inputs(1, 40, 2500, 4, dim=136, dtype=dtype, count=64))
    inputs |= {"is_causal": True, "causal_alignment": "bottom_right"}
    prefill = ranking.compiled(inputs)
    step = ranking.compiled(inputs | {name: inputs[name][:, -1:] for name in ("query", "weights")})
    for variant in set(native.cpu.runnable_variants()) - {"amx_bf16"}:  # AMX sums in another order than a step.
        native.cpu.prefer_variant(variant)
        whole = prefill()
        ranking.assert_best_up_to_rounding(whole, inputs)
        ranking.assert_equal(step(), {name: x[:, -1:] for name, x in whole.items()})


def test_the_ranking_handlers_refuse_wrong_buffers_and_pass_over_bad_indices(monkeypatch):
    calls = []

    def recording(target, results):
        def call(*inputs, **attributes):
            calls.append((target, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs], results, attributes))
            return jax.ffi.ffi_call(target, results)(*inputs, **attributes)

        return call

    monkeypatch.setattr(cpu, "ffi_call", recording)
    ranking.check(with_cotangent(ranking_inputs(2, 3, 11, 4, 2, dim=5, count=4)))
    assert len(calls) == 3
    for target, inputs, results, attributes in calls:
        bad = np.array([-(2**31), -1, 11, 2**31 - 1], np.int32)
        arrays = [np.broadcast_to(bad if x.dtype == np.int32 else 1, x.shape).astype(x.dtype) for x in inputs]
        found = jax.ffi.ffi_call(target, results)(*arrays, **attributes)
        assert np.any(found[0]) != target.endswith("derivative")
        for axis in (1, 2):
            shape = tuple(size + (at == axis) for at, size in enumerate(results[0].shape))
            wrong = jax.ffi.ffi_call(target, [results[0].update(shape=shape), *results[1:]])
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"CPU kernel: `\w+` has the wrong"):
                jax.block_until_ready(wrong(*arrays, **attributes))
