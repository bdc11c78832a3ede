"""Every order of derivative of one call, and the same of dense attention in plain JAX, which is not the library's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from support import dense, harness, reference
from support.accuracy import slopes_last
from support.layouts import BATCH_MAJOR

FIRST = ("jvp", "transposed-vjp")
SECOND = ("jvp-of-vjp", "vjp-of-vjp", "vjp-of-jvp", "jvp-of-jvp")
THIRD = ("jvp-of-jvp-of-vjp", "vjp-of-jvp-of-vjp", "vjp-of-jvp-of-jvp")


def scrambled(arrays, factor):
    """Another array like each, as a function of its elements. So it follows any layout, and has NaN where they do."""
    return jax.tree.map(lambda x: ((x.astype(np.float32) * factor) % 2 - 1).astype(x.dtype), arrays)


def orders_of(attend, x, cotangents, orders, cast=lambda arrays: arrays):
    """`attend` takes the dictionary `x`, and gives the output and the log-sum-exp. Every input of a pass is varied."""
    u, v, w = (cast(scrambled(x, factor)) for factor in (8, 16, 32))
    g, h, k = cast(cotangents), cast(scrambled(cotangents, 8)), cast(scrambled(cotangents, 16))
    x = cast(x)

    def vjp(function, primals, cotangent):
        return jax.vjp(function, *primals)[1](cotangent)

    def push(x, u):
        return jax.jvp(attend, (x,), (u,))[1]

    def pull(x, g):
        return vjp(attend, (x,), g)[0]

    def push_twice(x):
        return jax.jvp(push, (x, u), (v, w))[1]

    def push_pull(x, g):
        return jax.jvp(pull, (x, g), (u, h))[1]

    compositions = {
        "jvp": lambda: push(x, u),
        "transposed-vjp": lambda: jax.linear_transpose(functools.partial(pull, x), g)(u),
        "jvp-of-vjp": lambda: push_pull(x, g),
        "vjp-of-vjp": lambda: vjp(pull, (x, g), u),
        "vjp-of-jvp": lambda: vjp(lambda x: push(x, u), (x,), g),
        "jvp-of-jvp": lambda: push_twice(x),
        "jvp-of-jvp-of-vjp": lambda: jax.jvp(push_pull, (x, g), (v, k))[1],
        "vjp-of-jvp-of-vjp": lambda: vjp(push_pull, (x, g), v),
        "vjp-of-jvp-of-jvp": lambda: vjp(push_twice, (x,), g),
    }
    found = {}
    for order in orders:
        parts = compositions[order]()
        for part in (parts,) if isinstance(parts, dict) else parts:
            found |= {f"{order} {name}": result for name, result in part.items()}
    return found


def step(orders, function, static, arrays):
    """In the place of `sharding.meshes.both_passes`."""
    arrays = dict(arrays)
    cotangents = {"output": arrays.pop("d_output"), "log_sum_exp": arrays.pop("d_log_sum_exp")}
    varied = {name: arrays.pop(name) for name in harness.DIFFERENTIABLE if name in arrays}

    def attend(varied):
        return dict(zip(cotangents, function(**varied, **arrays, **static, return_residual=True), strict=False))

    return orders_of(attend, varied, cotangents, orders)


def completed(inputs):
    rows = np.random.default_rng(0).standard_normal(inputs["query"].shape[:3], np.float32)
    return {"d_log_sum_exp": rows} | inputs


def run(inputs, orders, *, layout=BATCH_MAJOR, function=harness.attention):
    """Under `jit`, with NaN beyond the lengths. Inputs and results are batch-major either way."""
    inputs = harness.poison_beyond_lengths(completed(inputs))
    arrays = {name: layout.convert(name, x) for name, x in inputs.items() if isinstance(x, np.ndarray | jax.Array)}
    static = {name: x for name, x in inputs.items() if name not in arrays} | layout.keywords
    found = jax.jit(functools.partial(step, orders, function, static))(arrays)
    return {name: layout.convert(name, np.asarray(x)) for name, x in found.items()}


def plain_attention(inputs, rounded):
    """The function for `orders_of`. `rounded` follows every step that naive attention takes in the inputs' dtype."""
    batch, queries, heads, head_dim = inputs["query"].shape
    visible, (p, j), *_ = reference.visibility(batch, queries, inputs["key"].shape[1], inputs)
    visible = visible & inputs.get("mask", True) & (np.asarray(inputs.get("bias", 0), float) > -np.inf)
    if "mask_mod" in inputs:
        visible = visible & dense.mask(inputs["mask_mod"], heads, p, j)
    counts = reference.times_chosen(batch, queries, heads, inputs["key"].shape[1], inputs)
    visible = np.broadcast_to(visible & (counts > 0), (batch, heads, *p.shape[2:]))
    kept = harness.dropout_pattern(inputs) / (1 - inputs["dropout_rate"]) if inputs.get("dropout_rate") else 1.0

    def attend(varied):
        given = inputs | varied
        if given["value"] is None:
            given["value"] = given["key"][..., : given["value_head_dim"]]
        query, key, value = (rounded(given[name]) for name in ("query", "key", "value"))
        key, value = (jnp.broadcast_to(x, (batch, *x.shape[1:])).repeat(heads // x.shape[2], 2) for x in (key, value))
        scores = rounded(given.get("scale", head_dim**-0.5) * rounded(jnp.einsum("btnd,bsnd->bnts", query, key)))
        if cap := given.get("logits_soft_cap"):
            scores = rounded(cap * rounded(jnp.tanh(scores / cap)))
        slopes = jnp.asarray(given.get("alibi_slopes", 0), scores.dtype)[..., None, None]
        scores = jnp.where(visible, scores + given.get("bias", 0), 0) - slopes * abs(p - j).astype(scores.dtype)
        if score_mod := given.get("score_mod"):
            score_mod = functools.partial(score_mod, given["learned"]) if "learned" in given else score_mod
            scores = jax.vmap(score_mod)(scores.ravel(), *dense.arguments_at(scores.shape, p, j)).reshape(scores.shape)
        scores += np.log(counts.clip(1)).astype(scores.dtype)
        sinks = jnp.broadcast_to(jnp.asarray(given.get("sinks", -np.inf))[..., None, None], (*scores.shape[:3], 1))
        scores = jnp.concatenate([jnp.where(visible & (scores > -np.inf), scores, -np.inf), sinks], axis=-1)

        largest = jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True)
        is_empty = largest == -np.inf
        exponentials = jnp.exp(scores - jnp.where(is_empty, 0, largest))
        total = jnp.where(is_empty, 1, exponentials.sum(axis=-1, keepdims=True))
        weights = rounded(rounded(exponentials / total)[..., :-1] * jnp.asarray(kept, scores.dtype))
        output = rounded(jnp.einsum("bnts,bsnv->btnv", weights, value))
        return {"output": output, "log_sum_exp": (largest + jnp.log(total))[..., 0].swapaxes(1, 2)}

    return attend


def expected(inputs, orders, dtype=np.float64, rounded=lambda x: x):
    inputs = completed(inputs)
    varied = {name: inputs[name] for name in harness.DIFFERENTIABLE if isinstance(inputs.get(name), np.ndarray)}
    cotangents = {name: inputs[f"d_{name}"] for name in ("output", "log_sum_exp")}

    def cast(arrays):
        return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0).astype(dtype), arrays)

    attend = plain_attention(inputs, rounded)
    with jax.numpy_rank_promotion("allow"):
        return dense.in_precision(dtype, jax.jit(lambda *x: orders_of(attend, *x, orders, cast)), varied, cotangents)


def with_rows_negated(inputs, seed):
    """Some rows of the cotangents, at random."""
    inputs = completed(inputs)
    is_negated = np.random.default_rng(seed).random(inputs["d_log_sum_exp"].shape) < 0.5
    return inputs | {
        "d_output": np.where(is_negated[..., None], -inputs["d_output"], inputs["d_output"]),
        "d_log_sum_exp": np.where(is_negated, -inputs["d_log_sum_exp"], inputs["d_log_sum_exp"]),
    }


def assert_accurate(got, inputs, orders, *, tf32=False):
    """The bound for higher derivatives in docs/reference/accuracy.md."""
    dtype = jnp.finfo(inputs["query"].dtype)
    bits = 10 if tf32 else dtype.nmant

    def exact_and_naive(inputs, orders):
        naive = expected(inputs, orders, np.float32, lambda x: jax.lax.reduce_precision(x, dtype.nexp, bits))
        truth = expected(inputs, orders)
        return truth, {name: abs(naive[name] - x).max(initial=0) for name, x in truth.items()}

    truth, naive_errors = exact_and_naive(inputs, orders)
    assert got.keys() == truth.keys()
    for name, x in slopes_last(truth):
        order, of = name.split()
        size = abs(x).max(initial=1)
        if of in ("scale", "sinks"):  # Each is one sum over many rows, which may cancel.
            size = max(size, np.linalg.norm(truth[f"{order} query"]) * inputs["query"].shape[-1] ** 0.5)
        rounding = 2.0 ** -min(bits, jnp.finfo(got[name].dtype).nmant)
        limit = 3 * naive_errors[name] + 4 * rounding * size
        if of in ("alibi_slopes", "learned") and abs(got[name] - x).max() > limit:  # As in `accuracy.FEW_SUMS`.
            draws = [exact_and_naive(with_rows_negated(inputs, seed), [order])[1][name] for seed in range(8)]
            limit = 3 * np.median(draws) + 4 * rounding * size
        np.testing.assert_allclose(got[name].astype(float), x, rtol=0, atol=limit, equal_nan=False, err_msg=name)


def check(backend, inputs, orders, **how):
    got = run(inputs, orders, **how)
    is_tf32 = inputs["query"].dtype == np.float32 and backend.has_tf32
    assert_accurate(got, inputs, orders, tf32=is_tf32)
    return got
