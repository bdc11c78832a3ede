"""`varlen_attention` against the float64 reference for the same sequences as a padded batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from support import derivatives
from support.harness import check, make_inputs, on_the_kernels
from support.random_cases import MASK_MODS, SCORE_MODS
from support.varlen import bounds_of, pack, padded_case

sweep = pytest.mark.sweep
# Sequences with fewer queries than keys, with none, with more, with no keys, and with neither.
QUERIES, KEYS = [2, 0, 70, 5, 3, 0, 130], [90, 11, 57, 6, 0, 0, 131]


def may_miss_as_a_batch_does(request):
    """For a known limit of docs/reference/accuracy.md. The padded call has the same error, under a tenth too large."""
    request.applymarker(pytest.mark.xfail(reason="float32 with a handful of queries", raises=AssertionError))


def random_varlen_case(seed, dtypes):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def lengths(longest):
        return [longest, *(int(pick(0, 1, rng.integers(longest), rng.integers(longest))) for _ in range(sequences - 1))]

    # The longest sequence chooses among the CPU's kernels: for tiny sequences, for decoding, and for the rest.
    sequences, (queries, keys) = pick(2, 5, 19), ((150, 200), (9, 12), (5, 600))[seed % 3]
    sequences = min(sequences, 5) if keys > 12 else sequences
    order, heads = rng.permutation(sequences), pick(2, 4)
    of_queries, of_keys = ([each[n] for n in order] for each in (lengths(queries), lengths(keys)))
    sizes = {"heads": heads, "key_heads": 2, "dim": pick(16, 24), "value_dim": pick(None, 8), "dtype": pick(*dtypes)}
    of_keys = of_keys if keys == 600 else pick(of_keys, None)
    if of_keys and sizes["dtype"] == np.float32:
        # A lone key's gradient is rounding noise that grows with its queries. test_precise_gradients.py bounds that.
        of_keys = [2 if count == 1 and rows > 16 else count for rows, count in zip(of_queries, of_keys, strict=True)]
    inputs, attend = padded_case(of_queries, of_keys, spare=pick(1, 170), heads_first=pick(0, 0, 1), **sizes)
    options = {
        "is_causal": True,
        "local_window_size": pick((20, 2), (None, 3), np.array([7, -1])),
        "alibi_slopes": rng.random(pick(heads, (sequences, heads)), np.float32) / 8,
        "logits_soft_cap": 4.0,
        "sinks": rng.standard_normal(heads, np.float32),
        "scale": np.array(0.3, np.float32),
        "d_log_sum_exp": rng.standard_normal(inputs["query"].shape[:3], np.float32),
        "reproducible": True,
        "precise_gradients": False,
    }
    return inputs | {name: x for name, x in options.items() if rng.random() < 0.4}, attend


@pytest.mark.quick_on("xla", "cuda_sm80")
def test_each_sequence_is_aligned_by_itself(backend):
    inputs, attend = padded_case(QUERIES, KEYS, heads=4, key_heads=2, dim=16, dtype=backend.dtypes[0])
    check(backend, inputs | {"is_causal": True, "local_window_size": (40, 0)}, function=attend)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=sweep) for seed in range(3, 30))])
def test_random_sequences_and_options(backend, seed, request):
    if not backend.is_cuda and seed in (11, 23):
        may_miss_as_a_batch_does(request)
    inputs, attend = random_varlen_case(seed, backend.dtypes)
    check(backend, inputs, function=attend)


@pytest.mark.parametrize("key_lengths", [KEYS, None], ids=["own keys", "self-attention"])
def test_functions_get_the_sequence_and_indices_within_it(backend, key_lengths):
    inputs, attend = padded_case(QUERIES, key_lengths, dim=16, dtype=backend.dtypes[-1])
    learned = np.random.default_rng(0).standard_normal((2, 16), np.float32)
    functions = {"score_mod": SCORE_MODS[1], "mask_mod": MASK_MODS[0], "learned": learned}
    check(backend, inputs | functions, function=attend)


@pytest.mark.filterwarnings("ignore:jax_attn runs derivatives above")
@pytest.mark.parametrize(
    "orders",
    [
        derivatives.FIRST,
        pytest.param(derivatives.SECOND, marks=pytest.mark.slow),
        pytest.param(derivatives.THIRD[:1], marks=sweep),
    ],
    ids=["first", "second", "third"],
)
def test_derivatives(backend, orders, request):
    if backend.implementation == "cpu" and orders[0] in derivatives.THIRD:
        may_miss_as_a_batch_does(request)
    inputs, attend = padded_case([3, 70, 0, 9], [20, 66, 4, 0], dim=16, dtype=backend.dtypes[-1])
    derivatives.check(backend, inputs | {"is_causal": True, "precise_gradients": False}, orders, function=attend)


@on_the_kernels
def test_dropout_and_the_largest_scores_are_those_of_the_definition(backend):
    inputs = make_inputs(len(QUERIES), max(KEYS), dim=16, dtype=jnp.float16)
    arrays = [pack(inputs[name], lengths) for name, lengths in (("query", QUERIES), ("key", KEYS), ("value", KEYS))]
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0), "return_max_logit": True}

    def results(arrays, **more):
        def loss(arrays):
            found = jax_attn.varlen_attention(*arrays, bounds_of(QUERIES), bounds_of(KEYS), **options, **more)
            return jnp.sin(found[0].astype(np.float32)).sum(), found

        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(arrays))

    expected = results([x.astype(np.float32) for x in arrays], implementation="xla")
    assert expected[-1].shape == (2,)
    for got, wanted in zip(results(arrays), expected, strict=True):
        np.testing.assert_allclose(got.astype(np.float32), wanted, atol=2**-8 * float(abs(wanted).max()))


@pytest.mark.parametrize("bounds", [[0, 9, 4, 12], [1, 4, 9, 12], [0, 4, 9, 13], [0, -1, 9, 12]], ids=str)
def test_invalid_traced_bounds_give_nan(backend, bounds):
    x = make_inputs(queries=12, dim=16, dtype=backend.dtypes[0])["query"][0]
    output, pull_back = jax.vjp(lambda x: jax.jit(jax_attn.varlen_attention)(x, x, x, np.array(bounds)), x)
    assert jnp.isnan(output).all() and jnp.isnan(pull_back(x)[0]).all()
