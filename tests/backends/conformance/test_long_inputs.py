"""Inputs of several tiles, which wrap the kernels' pipelines and end in ragged tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.harness import check, details, make_inputs, run
from support.layouts import TIME_MAJOR

BF16 = jnp.bfloat16
sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype", "is_causal"),
    [
        pytest.param(64, 64, BF16, True, marks=pytest.mark.quick_on("cuda_sm80", "cuda_sm90")),
        (128, 128, BF16, False),
        (192, 128, np.float16, True),
        (256, 256, BF16, True),
        pytest.param(64, 64, np.float16, False, marks=sweep),
        pytest.param(96, 96, BF16, True, marks=sweep),
        pytest.param(128, 128, np.float16, True, marks=sweep),
        pytest.param(192, 192, BF16, False, marks=sweep),
        pytest.param(64, 256, BF16, False, marks=sweep),
        pytest.param(256, 32, BF16, True, marks=sweep),
    ],
)
def test_head_dims(backend, dim, value_dim, dtype, is_causal):
    inputs = make_inputs(1, 421, 433, heads=2, key_heads=1, dim=dim, value_dim=value_dim, dtype=dtype)
    check(backend, inputs | {"is_causal": is_causal})


def long_options():
    rng, length = np.random.default_rng(1), 530
    lengths = {
        "query_seq_lengths": np.array([300, 530], np.int32),
        "key_value_seq_lengths": np.array([517, 129], np.int32),
    }
    documents = np.searchsorted([140, 400], np.arange(length)).astype(np.int32)
    documents = np.stack([documents, documents[::-1] % 2])
    blocks = rng.choice([0.0, 0.5, 1.0], (2, 1, 3, 3)).repeat(256, -2).repeat(256, -1)[..., :length, :length]
    return {
        "padded causal": lengths | {"is_causal": True, "causal_alignment": "bottom_right", "reproducible": True},
        "packed": {"query_segment_ids": documents, "reproducible": True},
        "window": {"local_window_size": (300, 40), "alibi_slopes": np.array([0.01, 0.002], np.float32)},
        "dense mask": {"mask": rng.random(blocks.shape) < blocks, "logits_soft_cap": 2.0},
        "bias": lengths | {"bias": rng.standard_normal((2, 1, length, length)).astype(BF16)},
        "dropout": {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0), "sinks": np.array([1, 5], np.float32)},
    }


@pytest.mark.parametrize(
    "name",
    [
        "padded causal",
        "packed",
        *(pytest.param(name, marks=sweep) for name in ("window", "dense mask", "bias", "dropout")),
    ],
)
def test_options(backend, name):
    check(backend, make_inputs(2, 530, key_heads=1, dtype=BF16) | long_options()[name], layout=TIME_MAJOR)


def test_a_few_queries_against_a_long_cache(backend):
    """On CUDA and on the CPU alike, heads are packed into one tile and the keys are split."""
    inputs = make_inputs(2, 3, 1500, heads=6, key_heads=2, dtype=BF16) | {
        "key_value_seq_lengths": np.array([1410, 90], np.int32),
        "is_causal": True,
        "causal_alignment": "bottom_right",
        "alibi_slopes": np.linspace(0, 0.01, 6, dtype=np.float32),
        "sinks": np.linspace(-1, 6, 6, dtype=np.float32),
    }
    check(backend, inputs)


def test_packed_heads_keep_their_own_masks_and_dropout(backend):
    """Where three heads share the rows of a tile, a thread's two rows belong to different ones."""
    mask = np.arange(200) // 64 != np.array([0, 0, 0, 1, 2, 1])[:, None, None]
    inputs = make_inputs(1, 4, 200, heads=6, key_heads=2, dtype=BF16) | {"mask": mask}
    check(backend, inputs | {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0)})


@pytest.mark.parametrize(("dim", "value_dim"), [(40, 40), *(pytest.param(dim, 80, marks=sweep) for dim in (80, 32))])
def test_head_dims_whose_tiles_are_no_multiple_of_a_kibibyte(backend, dim, value_dim):
    inputs = make_inputs(1, 150, heads=1, dim=dim, value_dim=value_dim, dtype=np.float16)
    check(backend, inputs | {"logits_soft_cap": 30.0})


@pytest.mark.parametrize("queries", [80, pytest.param(150, marks=sweep)])
def test_grouped_heads_share_tiles_of_many_queries(backend, queries):
    """On CUDA, several tiles each hold a few queries of four heads."""
    rng = np.random.default_rng(0)
    inputs = make_inputs(2, queries, 250, heads=8, key_heads=2, dtype=BF16) | {
        "query_seq_lengths": np.array([queries, 33], np.int32),
        "local_window_size": (100, 0),
        "causal_alignment": "bottom_right",
        "query_segment_ids": np.tile(np.arange(queries, dtype=np.int32) // 64 % 2, (2, 1)),
        "key_value_segment_ids": np.tile(np.arange(250, dtype=np.int32) // 128, (2, 1)),
        "alibi_slopes": np.linspace(0, 0.05, 8, dtype=np.float32),
        "mask": (rng.random((8, queries, 250)) < 0.9) | (np.arange(queries)[:, None] < 32),
    }
    if queries == 150:
        inputs |= {
            "bias": rng.standard_normal((8, queries, 250)).astype(BF16),
            "dropout_rate": 0.2,
            "dropout_rng": jax.random.key(0),
        }
    assert "4 heads in a tile" in details(inputs) or not backend.is_cuda
    check(backend, inputs, layout=TIME_MAJOR)


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [(2, 2700, BF16), pytest.param(1, 16500, np.float32, marks=sweep), pytest.param(70, 5400, BF16, marks=sweep)],
)
def test_many_splits_are_merged(backend, queries, keys, dtype):
    """Several lanes then merge each piece of a row. Some splits are empty, and so is a whole row."""
    if dtype not in backend.dtypes:
        pytest.skip("this family has no such kernel")
    mask = (np.arange(keys) % 1000 < 700) & (np.arange(queries)[:, None] != 1)
    inputs = make_inputs(1, queries, keys, heads=2, key_heads=1, dim=24, value_dim=36, dtype=dtype) | {"mask": mask}
    inputs["key"][:, -500:] *= 3
    inputs["return_max_logit"] = True
    assert "keys split" in details(inputs) or not backend.is_cuda
    check(backend, inputs, layout=TIME_MAJOR)


def test_few_warps_merge_many_rows(backend):
    """With few splits there are few blocks, and each of their warps merges piece after piece."""
    inputs = make_inputs(1, 31, 1600, heads=2, key_heads=1, dim=24, value_dim=120, dtype=BF16)
    assert "keys split" in details(inputs) or not backend.is_cuda
    check(backend, inputs)


@pytest.mark.parametrize(
    ("dim", "value_dim", "bias_dtype"),
    [
        (256, 256, BF16),
        *(
            pytest.param(*case, marks=sweep)
            for case in [(128, 128, np.float32), (192, 128, BF16), (136, 200, np.float16)]
        ),
    ],
)
def test_entries_for_each_score_in_tiles_of_odd_widths(backend, dim, value_dim, bias_dtype):
    """A thread's bits of the mask then begin anywhere in a word."""
    rng = np.random.default_rng(0)
    inputs = make_inputs(1, 140, 350, heads=1, dim=dim, value_dim=value_dim, dtype=BF16)
    check(
        backend,
        inputs | {"mask": rng.random((140, 350)) < 0.3, "bias": rng.standard_normal((140, 350)).astype(bias_dtype)},
    )


def test_wide_heads_with_lengths(backend):
    inputs = make_inputs(2, 100, 170, heads=1, dim=256, dtype=BF16)
    check(backend, inputs | {"query_seq_lengths": np.array([70, 100]), "key_value_seq_lengths": np.array([161, 43])})


@pytest.mark.parametrize("dim", [256, pytest.param(64, marks=sweep)])
def test_gradients_beyond_a_length_are_zero_beside_nan(backend, dim):
    """A weight of 0 does not suffice there, since it is multiplied by the cotangent."""
    inputs = make_inputs(2, 100, 170, heads=1, dim=dim, dtype=BF16)
    inputs["d_output"][:, 0] = np.nan
    got = run(inputs | {"query_seq_lengths": np.array([70, 100]), "key_value_seq_lengths": np.array([161, 43])})
    for gradient in (got["d_key"], got["d_value"]):
        for example, length in zip(gradient, (161, 43), strict=True):
            assert np.isnan(example[:length]).all() and (example[length:] == 0).all()


def test_the_querys_gradient_beyond_its_length_is_zero_beside_nan(backend):
    inputs = make_inputs(2, 100, 170, heads=1, dtype=BF16)
    inputs["value"][:, 0] = np.nan
    got = run(inputs | {"query_seq_lengths": np.array([70, 100]), "key_value_seq_lengths": np.array([161, 43])})
    assert np.isnan(got["d_query"][0, :70]).all() and (got["d_query"][0, 70:] == 0).all()
