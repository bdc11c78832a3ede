"""Seeded random functions: trees of operations over the arguments and some arrays."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support import dense

LEARNED = 24  # Entries for each head.


class Trees:
    """Each method draws a function of `x`, which holds the arguments by name.

    A mask's floats are multiples of 1/8 or go through few roundings, and its thresholds are odd numbers, so that
    float32 and float64 agree on every comparison. Scores go only through what is smooth and of moderate slope.
    """

    def __init__(self, seed, batch, tokens):
        self.rng = rng = np.random.default_rng(seed)
        self.runs = jnp.asarray(np.sort(rng.integers(-3, 4, (batch, tokens))), np.int32)
        self.noise = jnp.asarray(rng.integers(-9, 10, tokens), np.int32)
        self.ramp = jnp.asarray(np.cumsum(rng.integers(3, size=tokens)) / 8 - 10, np.float32)
        self.blocks = jnp.asarray(rng.random((7, 5)) < 0.6)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def integer(self, depth):
        n, token = int(self.rng.integers(2, 90)) * self.pick(1, 1, -1), self.pick("query", "key")
        if depth == 0:
            return self.pick(
                *[lambda x: x[token]] * 5,
                lambda x: x["key"] - x["query"],
                lambda x: x["key"] + x["query"],
                lambda x: self.runs[x["batch"], x[token]],
                lambda x: self.noise[x[token]],
                lambda x: n + 9 * x["head"],
            )
        a, b, shift = self.integer(depth - 1), self.integer(self.rng.integers(depth)), abs(n) % 7
        c, y = self.truth(depth - 1), self.real(depth - 1)
        return self.pick(
            *[lambda x: a(x) - b(x)] * 3,
            *[lambda x: a(x) // n] * 2,
            lambda x: a(x) + b(x),
            lambda x: a(x) * b(x),
            lambda x: a(x) * n - b(x),
            lambda x: a(x) * 2**24 + b(x) + 2**30,  # It wraps around.
            lambda x: a(x) % n,
            lambda x: lax.rem(a(x), b(x)),
            lambda x: lax.div(a(x), b(x)),
            lambda x: abs(a(x) - b(x)),
            lambda x: -a(x),
            lambda x: jnp.maximum(a(x), b(x)),
            lambda x: a(x).clip(-abs(n), abs(n)),
            lambda x: (a(x) - b(x)) >> shift,
            lambda x: lax.shift_right_logical(a(x) - b(x), np.int32(shift)),
            lambda x: a(x) << shift,
            lambda x: a(x) & b(x),
            lambda x: a(x) ^ b(x),
            lambda x: jnp.where(c(x), a(x), b(x)),
            lambda x: self.noise[a(x) - b(x)],
            lambda x: y(x).astype(np.int32),
            lambda x: (a(x) - b(x)).astype(np.int8).astype(np.int32),
            lambda x: ((a(x) - b(x)).astype(np.uint32) // 64).astype(np.int32),
        )

    def real(self, depth):
        token = self.pick("query", "key")
        if depth == 0:
            return self.pick(lambda x: self.ramp[x[token]], lambda x: x[token].astype(np.float32) / 8)
        a, b, c = self.real(depth - 1), self.real(0), self.truth(depth - 1)
        return self.pick(
            *[lambda x: a(x) - b(x)] * 2,
            lambda x: a(x) + b(x),
            lambda x: jnp.floor(a(x) - b(x)),
            lambda x: abs(a(x) - b(x)),
            lambda x: jnp.minimum(a(x), b(x)),
            lambda x: jnp.where(c(x), a(x), -jnp.inf),
        )

    def truth(self, depth):
        a, b, n = self.integer(depth), self.integer(0), int(self.rng.integers(-40, 150))
        y, z, threshold = self.real(depth), self.real(0), float(self.rng.standard_normal())
        function = self.pick(jnp.log, jnp.sqrt, jnp.tanh, jnp.exp, jnp.square, jnp.reciprocal, jnp.cos)
        simple = (
            *[lambda x: a(x) <= b(x)] * 2,
            lambda x: a(x) == b(x),
            lambda x: a(x) - b(x) != n,
            lambda x: a(x) + b(x) > n,
            lambda x: y(x) < z(x),
            lambda x: function(y(x) - z(x)) > threshold,
            lambda x: y(x) * z(x) <= 30 * threshold,
            lambda x: self.blocks[a(x) // 40, b(x) // 50],
        )
        if depth == 0:
            return self.pick(*simple)
        c, d = self.truth(depth - 1), self.truth(depth - 1)
        return self.pick(*simple, lambda x: c(x) & d(x), lambda x: c(x) | d(x), lambda x: c(x) ^ d(x), lambda x: ~c(x))

    def smooth(self, depth):
        index, row = self.integer(self.rng.integers(2)), self.pick(lambda x: x["head"], lambda x: 0)
        if depth == 0:
            return self.pick(lambda x: x["score"], *[lambda x: x["learned"][row(x), index(x) % LEARNED]] * 2)
        a, b, c = self.smooth(depth - 1), self.smooth(depth - 1), self.truth(0)
        function = self.pick(jnp.sin, jax.nn.softplus, jax.nn.sigmoid, jax.nn.silu, lax.erf, jnp.arctan, jnp.arcsinh)
        return self.pick(
            lambda x: a(x) - b(x),
            lambda x: a(x) * jnp.cos(b(x)),
            lambda x: a(x) / (2 + b(x) ** 2),
            lambda x: function(a(x)) + b(x),
            lambda x: jnp.logaddexp(a(x), b(x)),
            lambda x: jnp.where(c(x), a(x), b(x)),
        )


ARGUMENTS = ("batch", "head", "query", "key")


def random_mask(seed, batch, tokens):
    tree = Trees(seed, batch, tokens).truth(1 + seed % 2)
    return lambda *arguments: tree(dict(zip(ARGUMENTS, arguments, strict=True)))


def random_mask_with_keys(seed, batch, tokens):
    """One that hides nearly all is drawn again."""
    p, j = np.broadcast_to(np.indices((tokens, tokens))[:, None, None], (2, batch, 1, tokens, tokens))
    masks = (random_mask(each, batch, tokens) for each in itertools.count(seed, 1000))
    return next(mask for mask in masks if dense.mask(mask, 2, p, j).mean() > 0.05)


def random_score_mod(seed, batch, tokens):
    """It takes the learned array first."""
    tree = Trees(seed, batch, tokens).smooth(2)
    return lambda *all: all[1] + tree(dict(zip(("learned", "score", *ARGUMENTS), all, strict=True))) / 2


def with_rule(is_reverse, calls_itself, function, rule):
    """`function` of x and y, whose derivative along either is `rule(tangent, x, y, result)` times 1 or -1/2."""
    custom = (jax.custom_vjp if is_reverse else jax.custom_jvp)(function)

    def forward(x, y):
        result = (custom if calls_itself else function)(x, y)
        return result, (x, y, result)

    def jvp(primals, tangents):
        result, saved = forward(*primals)
        return result, rule(tangents[0], *saved) - rule(tangents[1], *saved) / 2

    if is_reverse:
        custom.defvjp(forward, lambda saved, cotangent: (rule(cotangent, *saved), -rule(cotangent, *saved) / 2))
    else:
        custom.defjvp(jvp)
    return custom


LINEAR_RULES = (
    lambda t, x, y, result: -t,
    lambda t, x, y, result: t * jnp.cos(x) + t * y,
    lambda t, x, y, result: t * (1 - result * result / 4),
    lambda t, x, y, result: jnp.where(x > 0, t, 0),
    lambda t, x, y, result: jnp.where(x != y, t / jnp.where(x != y, x - y, 1), 0),
    lambda t, x, y, result: t * jax.nn.softplus(x) * jax.nn.relu(y),
)
NONLINEAR_RULES = (
    lambda t, x, y, result: jnp.clip(t, -0.1, 0.1),
    lambda t, x, y, result: jnp.sign(t),
    lambda t, x, y, result: t * t,
    lambda t, x, y, result: t + x / 8,
    lambda t, x, y, result: jnp.where(t * x > 0, t, 0),
    lambda t, x, y, result: t / (1 + abs(t)),
    lambda t, x, y, result: jnp.ones_like(t),
)
# Each has a kink or an infinite slope at 0, at 1, or where x equals y.
SINGULAR = (
    lambda x, y: jnp.sqrt(jax.nn.relu(x)) + y,
    lambda x, y: jax.nn.relu(x) ** 1.5 - y,
    lambda x, y: jax.nn.relu(x) ** (2 + jnp.tanh(y)) / 4,
    lambda x, y: jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), y),
    lambda x, y: lax.clamp(-1.0, x, abs(y)),
    lambda x, y: jnp.clip(x, -1, 1) * y,
    lambda x, y: jnp.arctan2(x, 1 + y * y) * jnp.sinc(x),
    lambda x, y: jax.nn.softplus(x - y),
    lambda x, y: jnp.logaddexp(x, y),
    lambda x, y: jax.nn.relu6(x) * jax.nn.elu(y),
    lambda x, y: jax.scipy.special.xlogy(jax.nn.relu(x), 1 + abs(y)),
    lambda x, y: jnp.maximum(x, y) + lax.round(x),
    lambda x, y: jnp.hypot(x, y),
)


def random_score_mod_with_rules(seed, modes, is_linear=True):
    """One that JAX can differentiate in these `modes`, from the innermost. It takes the learned array first.

    All values but the last stay exact, or else a rounding could put one on either side of a kink.
    """
    trees = Trees(seed, 1, 1)
    pick, is_reverse = trees.pick, trees.pick(False, modes[0] == "vjp")

    def leaf():
        index = pick(lambda q, k: 0, lambda q, k: q, lambda q, k: k, lambda q, k: k - q, lambda q, k: q * k % LEARNED)
        return pick(lambda w, s, h, q, k: s, lambda w, s, h, q, k: w[h, index(q, k)])

    def of_two(function, a, b):
        return lambda *x: function(a(*x), b(*x))

    def custom(rules, a, b):
        function = pick(lambda x, y: x, lambda x, y: x * y, lambda x, y: jnp.round(x) - y, jnp.maximum)
        calls_itself = pick(False, not (is_reverse and "jvp" in modes))
        return of_two(with_rule(is_reverse, calls_itself, function, pick(*rules)), a, b)

    first = custom(LINEAR_RULES if is_linear else NONLINEAR_RULES, leaf(), lambda w, s, h, q, k: s)
    second = pick(leaf(), custom(LINEAR_RULES, leaf(), leaf()))
    tree = of_two(pick(*SINGULAR), *pick((first, second), (second, first)))
    return lambda w, score, batch, *rest: score / 2 + tree(w, score, *rest) / 2
