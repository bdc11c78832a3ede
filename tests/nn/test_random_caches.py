"""Each kind of cache under random chunks, padding, rewinds and resets, against a model that keeps lists of tokens."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn import CacheSpec
from support.layers import Linen, Nnx

CALLS, BATCH, CHUNK, HEADS, DIM = 12, 3, 3, 4, 4
SLOTS = {"dense": 8, "rolling": 5, "paged": 8, "cross": CHUNK}  # For each example. Some runs outgrow them.
SLOPES = np.float32([0.5, 0.25, 0.125, 0.0625])
# Of the largest value. The reference rounds what is stored, so only 16-bit attention adds more than float32's error.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 2e-3, "int8": 1e-5, "float8_e4m3fn": 1e-5}
QUANTISED = {"int8": 127, "float8_e4m3fn": 448}


class Token(NamedTuple):
    source: int  # Its row among those of all calls.
    position: int
    is_padding: bool


@dataclass
class CacheModel:
    """One example's cache."""

    kind: str
    tokens: list = field(default_factory=list)
    overwritten: set = field(default_factory=set)  # Since the cache was last empty.

    def keep_first(self, count):
        del self.tokens[count:]
        if not count:
            self.overwritten.clear()

    def append(self, new):
        if self.kind == "cross":
            self.tokens = new or self.tokens
            return
        for token in new:
            self.tokens.append(token)
            if self.kind == "rolling" and len(self.tokens) > SLOTS["rolling"]:
                self.overwritten.add(self.tokens[-SLOTS["rolling"] - 1])

    def seen_from(self, position, left):
        if self.kind == "cross":
            return self.tokens
        return [
            token for token in self.tokens if not token.is_padding and position - left <= token.position <= position
        ]

    def gives_nan(self, position, left):
        if self.kind == "rolling":
            return any(not token.is_padding and token.position >= position - left for token in self.overwritten)
        return len(self.tokens) > SLOTS[self.kind]


def random_run(kind, seed):
    """The calls' integers, and from the model: what each query sees, how far away that is, and which rows are what."""
    rng, rows = np.random.default_rng(seed), CALLS * CHUNK
    calls = {
        "index": np.zeros((CALLS, BATCH), np.int32),  # To which the cache's is lowered before the call.
        "lengths": rng.integers(0, CHUNK + 1, (CALLS, BATCH), np.int32),
        "shown": rng.random((CALLS, BATCH, CHUNK)) > (0.25 if kind == "rolling" else -1),
        "positions": np.zeros((CALLS, BATCH, CHUNK), np.int32),
        "left": np.full(CALLS, rng.integers(1, 4), np.int32),
    }
    visible, distances = np.zeros((BATCH, rows, rows), bool), np.zeros((BATCH, rows, rows), np.float32)
    is_query, is_nan = np.zeros((2, CALLS, BATCH, CHUNK), bool)
    models = [CacheModel(kind) for _ in range(BATCH)]
    origins = rng.choice([0, -1, -4, -7, -1000, 50, -(2**31)], BATCH) * (kind == "rolling")
    for call, example in np.ndindex(CALLS, BATCH):
        at, model = (call, example), models[example]
        count = len(model.tokens)
        calls["index"][at] = first = rng.choice([count, max(count - rng.integers(1, 4), 0), 0], p=[0.65, 0.27, 0.08])
        model.keep_first(first)
        calls["positions"][at] = positions = origins[example] + first + np.arange(CHUNK)
        new = range(calls["lengths"][at])
        model.append([Token(call * CHUNK + n, positions[n], not calls["shown"][at][n]) for n in new])
        for n in range(CHUNK) if kind == "cross" else new:
            is_query[at][n] = True
            is_nan[at] |= model.gives_nan(positions[n], calls["left"][call])
            for token in model.seen_from(positions[n], calls["left"][call]):
                visible[example, call * CHUNK + n, token.source] = True
                distances[example, call * CHUNK + n, token.source] = (positions[n] - token.position) * (kind != "cross")
        if kind == "cross" and example == BATCH - 1:
            is_nan[call] = not any(model.tokens for model in models)
    return calls, visible, distances, is_query & ~is_nan, is_query & is_nan


@jax.jit
def plain_attention(visible, distances, *inputs):
    """Over the tokens of all calls at once. The inputs and the result are [calls, batch, chunk, features]."""
    query, key, value = (x.swapaxes(0, 1).reshape(BATCH, -1, HEADS, DIM) for x in inputs)
    scores = jnp.einsum("btnd,bsnd->bnts", query, key) / DIM**0.5 - SLOPES.reshape(1, -1, 1, 1) * distances[:, None]
    weights = jnp.where(visible[:, None], jnp.exp(scores), 0)
    weights /= jnp.where(visible.any(-1)[:, None, :, None], weights.sum(-1, keepdims=True), 1)
    return jnp.einsum("bnts,bsnd->btnd", weights, value).reshape(BATCH, CALLS, CHUNK, -1).swapaxes(0, 1)


def dequantised(x, dtype):
    heads = x.reshape(-1, DIM)
    scales = np.abs(heads).max(axis=-1, keepdims=True) / np.float32(QUANTISED[dtype])
    stored = np.rint(heads / scales) if dtype == "int8" else (heads / scales).astype(jnp.dtype(dtype))
    return (stored.astype(np.float32) * scales).reshape(x.shape)


def decoder(flavour, kind, dtype, time_major, is_stacked):
    """All calls in one scan, through a layer whose projections are the identity."""

    def turn(x):
        return x.swapaxes(0, 1) if time_major else x

    sizes = {"page_size": 2} if kind == "paged" else {"slots": SLOTS[kind]}
    layer = flavour(cache_spec=CacheSpec(kind, dtype, **sizes), time_major=time_major, use_bias=False)
    longest = turn(np.zeros((BATCH, SLOTS[kind], HEADS * DIM), np.float32))
    inputs = [longest] * (2 if flavour is Linen else 1)
    identity = np.eye(HEADS * DIM, dtype=np.float32)
    parameters = jax.tree.map(lambda x: identity.reshape(x.shape), layer.parameters(*inputs))
    empty = jax.tree.map(lambda x: jnp.stack([x, x]) if is_stacked else x, layer.empty_cache(*inputs))
    table = np.random.default_rng(0).permutation(BATCH * 4).reshape(BATCH, 4)

    def step(cache, arguments):
        call, inputs = arguments
        options = {"key_value_seq_lengths": call["lengths"], "cache_layer": 1 if is_stacked else None}
        if kind != "cross":
            options |= {"local_window_size": (call["left"], 0), "alibi_slopes": SLOPES}
        if kind == "rolling":
            options |= {"mask": call["shown"][:, None, None], "query_positions": turn(call["positions"])}
        if kind == "paged":
            options["page_table"] = table
        lowered = jnp.minimum(cache["cache_index"], call["index"][None] if is_stacked else call["index"])
        output, cache = layer.decode(parameters, cache | {"cache_index": lowered}, *map(turn, inputs), **options)
        return cache, turn(output)

    return lambda calls, *inputs: jax.lax.scan(step, empty, (calls, inputs))[1]


def check_runs(flavour, kind, dtype, seeds, time_major=False, is_stacked=False):
    decode = decoder(flavour, kind, dtype, time_major, is_stacked)
    has_gradient = dtype not in QUANTISED and kind != "paged" and not is_stacked

    def with_gradients(function, d_output, *inputs):
        if not has_gradient:
            return [function(*inputs)]
        output, pull_back = jax.vjp(function, *inputs)
        return [output, *pull_back(d_output)]

    run = jax.jit(lambda calls, *arrays: with_gradients(functools.partial(decode, calls), *arrays))
    for seed in seeds:
        calls, visible, distances, is_right, is_nan = random_run(kind, seed)
        arrays = np.random.default_rng(seed).standard_normal((4, CALLS, BATCH, CHUNK, HEADS * DIM), np.float32)
        d_output, query, key, value = arrays if dtype in QUANTISED else arrays.astype(jnp.dtype(dtype)).astype("f4")
        if dtype in QUANTISED:  # Away from the ties, where a scale's last bit would decide how a number is rounded.
            key, value = ((x + dequantised(x, dtype)) / 2 for x in (key, value))
        d_output = d_output * is_right[..., None]
        is_token = (np.arange(CHUNK) < calls["lengths"][..., None])[..., None]
        got = run(calls, d_output, query, *(np.where(is_token, x, np.float32("nan")) for x in (key, value)))

        stored = (dequantised(x, dtype) if dtype in QUANTISED else x for x in (key, value))
        expected = with_gradients(functools.partial(plain_attention, visible, distances), d_output, query, *stored)
        assert np.isnan(np.asarray(got[0])[is_nan]).all(), f"seed {seed}"
        got[0], expected[0] = (np.asarray(results[0])[is_right] for results in (got, expected))
        for name, a, b in zip(("output", "d_query", "d_key", "d_value"), got, expected, strict=False):
            tolerance = TOLERANCES[dtype] * np.abs(b).max()
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, equal_nan=False, err_msg=f"{name}, seed {seed}")

    if not has_gradient:
        with pytest.raises(NotImplementedError, match="no derivative"):
            jax.eval_shape(jax.grad(lambda key: decode(calls, query, key, value).sum()), key)


def cases():
    """Each kind in each dtype, in alternating flavours and layouts."""
    for n, (kind, dtype) in enumerate((kind, dtype) for kind in SLOTS for dtype in TOLERANCES):
        marks = () if (kind, dtype) == ("rolling", "bfloat16") else pytest.mark.slow
        flavour, time_major = (Linen, Nnx)[n % 2], n % 3 == 1
        yield pytest.param(flavour, kind, dtype, time_major, marks=marks, id=f"{kind}-{dtype}")


@pytest.mark.parametrize(("flavour", "kind", "dtype", "time_major"), list(cases()))
def test_random_runs(flavour, kind, dtype, time_major):
    check_runs(flavour, kind, dtype, range(10), time_major)


@pytest.mark.sweep
@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize(("flavour", "kind", "dtype", "time_major"), list(cases()))
def test_more_random_runs(flavour, kind, dtype, time_major, is_stacked):
    check_runs(Nnx if flavour is Linen else Linen, kind, dtype, range(10, 110), not time_major, is_stacked)
