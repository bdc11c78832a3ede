"""Inputs for `sparse_attention`."""

import numpy as np

from support.harness import make_inputs
from support.layouts import LAYOUTS

INT32 = np.iinfo(np.int32)


def random_lists(batch, queries, lists, count, keys, block_size=1, seed=0):
    """[B,T,G,count] entries with repeats, of which about a fifth are out of range, some by as much as int32 allows."""
    rng = np.random.default_rng(seed)
    shape, blocks = (batch, queries, lists, count), -(-keys // block_size)
    bad = rng.choice([-1, -1, blocks, blocks + 1, INT32.min, INT32.max, 2**32 // block_size // 2 - 1], shape)
    return np.where(rng.random(shape) < 0.2, bad, rng.integers(max(blocks, 1), size=shape)).astype(np.int32)


def sparse_inputs(batch=2, queries=5, keys=150, heads=16, key_heads=1, *, count=40, block_size=1, lists=None, **sizes):
    """Inputs for `harness.check`. `lists` is the size of the indices' head axis."""
    inputs = make_inputs(batch, queries, keys, heads, key_heads, **{"dim": 32} | sizes)
    indices = random_lists(batch, queries, lists or key_heads, count, keys, block_size, sizes.get("seed", 0))
    return inputs | {"indices": indices, "block_size": block_size}


def as_latent(inputs):
    """The same call, with its values taken from the keys."""
    return inputs | {"value": None, "value_head_dim": inputs["value"].shape[-1]}


def every_sparse_option(inputs, seed=0):
    rng = np.random.default_rng(seed)
    (batch, queries, heads, _), keys = inputs["query"].shape, inputs["key"].shape[1]
    return {
        "is_causal": True,
        "causal_alignment": "bottom_right",
        "query_offset": rng.integers(-2, 3, batch, np.int32),
        "local_window_size": (keys * 3 // 4, None),
        "query_seq_lengths": rng.integers(queries // 2, queries + 1, batch, np.int32),
        "key_value_seq_lengths": rng.integers(keys // 2, keys + 1, batch, np.int32),
        "query_segment_ids": (rng.random((batch, queries)) < 0.2).astype(np.int32),
        "key_value_segment_ids": (rng.random((batch, keys)) < 0.2).astype(np.int32),
        "scale": np.array(0.25, np.float32),
        "logits_soft_cap": 4.0,
        "sinks": rng.standard_normal(heads, np.float32),
        "d_log_sum_exp": rng.standard_normal((batch, queries, heads), np.float32),
        "return_weights": True,
    }


def random_sparse_case(seed, dtypes):
    """Returns inputs and a layout."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    key_heads, block_size, dim = pick(1, 1, 2, 3), pick(1, 1, 1, 4, 16, 50, 64), pick(16, 40, 64, 72)
    inputs = sparse_inputs(
        *(pick(1, 2, 3), pick(1, 3, 20, 37), pick(1, 70, 333), key_heads * pick(1, 2, 5, 16, 20, 32, 70), key_heads),
        count=max(pick(1, 30, 64, 130, 200) // block_size, pick(1, 2)),
        block_size=block_size,
        lists=pick(1, key_heads),
        dim=dim,
        value_dim=pick(dim, dim, 8, 16),
        dtype=pick(*dtypes),
        seed=seed,
    )
    if 1 in (inputs["key"].shape[1], inputs["indices"].shape[-1] * block_size):
        # With one key, float32's dQ and dK are rounding noise: a known limit of docs/reference/accuracy.md.
        inputs |= {name: inputs[name].astype(dtypes[0]) for name in ("query", "key", "value", "d_output")}
    options = every_sparse_option(inputs, seed) | {"reproducible": True, "precise_gradients": False}
    inputs |= {name: x for name, x in options.items() if rng.random() < 0.4 and "segment" not in name}
    inputs |= {name: x for name, x in options.items() if "segment" in name} if pick(0, 0, 1) else {}
    inputs |= {name: inputs[name][:1] for name in pick((), (), (), ("key", "value"), ("indices",))}
    return as_latent(inputs) if pick(0, 0, 1) else inputs, pick(*LAYOUTS)
