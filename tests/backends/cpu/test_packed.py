"""Packed sequences and batch invariance in every build of the CPU kernels, and with any division of the work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cpu import backend as cpu
from jax_attn._extension import native
from support.hard_gradients import large_means
from support.harness import Backend, check, make_inputs, run
from support.invariance import Scenario, assert_same_bits
from support.threads import check_on_threads
from support.varlen import padded_case


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_one_long_sequence_among_short_ones(dtype):
    """With many threads, the long one's keys are several blocks, which the others lack."""
    inputs, attend = padded_case([5, 300, 0, 70, 1], [0, 700, 9, 64, 130], heads=1, dim=8, dtype=dtype, spare=800)
    check_on_threads(inputs | {"is_causal": True}, (1, 64), function=attend)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(3, 9))])
def test_each_build_is_batch_invariant(variant, seed):
    native.cpu.assume_threads(7)
    Scenario(seed, longest=1300, dtype=jnp.bfloat16 if "bf16" in variant else None).check()


@pytest.mark.parametrize("heads", [1, 7, 24])
def test_a_decoding_step_rounds_a_wide_head_as_prefill_does(variant, heads):
    """Every build sums 300 features in several blocks. The log-sum-exp shows what a bfloat16 output would hide."""
    dtype = jnp.bfloat16 if "bf16" in variant else np.float32
    inputs = make_inputs(1, 200, heads=heads, key_heads=1, dim=300, dtype=dtype)
    options = {"causal_alignment": "bottom_right", "batch_invariant": True, "return_residual": True}
    prefill, step = (
        jax_attn.dot_product_attention(query, inputs["key"], inputs["value"], is_causal=True, **options)
        for query in (inputs["query"], inputs["query"][:, -1:])
    )
    assert_same_bits(step, [x[:, -1:] for x in prefill])


def test_the_kernels_go_by_the_bounds_and_survive_any(monkeypatch):
    """A wrong result is allowed here, since Python sends only valid bounds. The sanitizers judge the accesses."""
    ffi_call, seen = cpu.ffi_call, []

    def with_other_bounds(bounds, target, results):
        def call(*inputs, names, **attributes):
            seen.extend(names.split())
            inputs = [bounds if name.endswith("_bounds") else x for name, x in zip(names.split(), inputs, strict=False)]
            return ffi_call(target, results)(*map(jnp.asarray, inputs), names=names, **attributes)

        return call

    x = np.ones((100, 2, 8), np.float32)
    for bounds in ([2**31 - 1, -(2**31), 70, 2**31 - 1], [90, 40, 95, 3]):
        monkeypatch.setattr(cpu, "ffi_call", functools.partial(with_other_bounds, np.array([bounds], np.int32)))
        gradient = jax.jit(jax.grad(lambda x: jax_attn.varlen_attention(x, x, x, [0, 1, 2, 3], is_causal=True).sum()))
        assert np.isfinite(gradient(x)).all()
        jax.clear_caches()
    assert "query_bounds" in seen and "query_segments" not in seen


@pytest.mark.parametrize(("queries", "keys"), [(13, 21), (16, 40), (70, 1100)])
def test_batch_invariant_gradients_are_precise(variant, queries, keys):
    """The sums of the rounded weights must be kept for tiny and short calls too, and survive merging the splits."""
    inputs = large_means(queries=queries, keys=keys)
    check(Backend("cpu"), inputs | {"batch_invariant": True})


def test_both_passes_compute_a_short_sequences_scores_alike():
    """Only a long neighbour keeps it from the skinny product, which rounds huge scores differently."""
    inputs, attend = padded_case([1, 16], [40, 40], heads=1, dim=64, dtype=np.float32)
    found = run(inputs | {"query": inputs["query"] * 1e7}, function=attend)
    np.testing.assert_allclose(found["d_value"][0].sum(axis=0), inputs["d_output"][0, 0], rtol=1e-5)


@pytest.mark.parametrize("longest", [9, 200], ids=["tiny", "long"])
def test_a_function_learns_a_value_for_each_token(longest):
    """Its mask hides whole tiles, which are not those that XLA has classified."""
    lengths = [3, longest, 0, longest - 2, 1]
    inputs, attend = padded_case(lengths, lengths[::-1], dim=8, dtype=np.float32)
    inputs["learned"] = np.random.default_rng(0).standard_normal((2, 200), np.float32)
    inputs["score_mod"] = lambda table, score, b, h, q, k: score * table[0, q % 200] + table[1, k] * table[h, b]
    inputs["mask_mod"] = lambda b, h, q, k: (k < 70) | (q > 150)
    check_on_threads(inputs, (1, 7), function=attend)


def test_nan_stays_in_its_own_sequence():
    x = np.ones((100, 2, 8), np.float32)
    options = {"score_mod": lambda score, b, h, q, k: score + b.astype(score.dtype), "is_causal": True}
    output = jax_attn.varlen_attention(x, x, jnp.asarray(x).at[41].set(np.nan), [0, 40, 43, 100], **options)
    assert np.flatnonzero(np.isnan(output).any(axis=(1, 2))).tolist() == [40, 41, 42]


def test_a_tile_heeds_each_classified_tile_that_it_overlaps():
    """The second sequence's first tile begins in one that the mask shows whole, and ends in one that it hides."""
    inputs, attend = padded_case([32, 160], dim=8, dtype=np.float32)
    check(Backend("cpu"), inputs | {"mask_mod": lambda b, h, q, k: k < 32}, function=attend)
