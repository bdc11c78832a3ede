"""Users' functions at every score, by `jax.vmap`. Nothing here is the library's."""

import functools

import jax
import numpy as np


def in_precision(dtype, function, *arguments):
    with (
        jax.enable_x64(dtype == np.float64),
        jax.numpy_dtype_promotion("standard"),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        return jax.tree.map(np.asarray, function(*arguments))


def arguments_at(shape, p, j):
    """Flat batch, head, query and key, for [B,N,T,S]."""
    return [np.broadcast_to(x, shape).astype(np.int32).ravel() for x in (*np.indices(shape, sparse=True)[:2], p, j)]


def mask(mask_mod, heads, p, j):
    shape = (len(p), heads, *p.shape[2:])
    return in_precision(np.float64, _mask, mask_mod, *arguments_at(shape, p, j)).reshape(shape)


@functools.partial(jax.jit, static_argnums=0)
def _mask(mask_mod, *arguments):
    return jax.vmap(mask_mod)(*arguments)


class Changed:
    """What `score_mod` makes of [B,N,T,S] scores, in their precision. It takes any `learned` array first.

    It never sees a hidden score: one that is visible stands in for those.
    """

    def __init__(self, score_mod, learned, scores, visible, p, j):
        self.scores, self.slopes, self._score_mod, self._learned = scores, np.ones(()), score_mod, learned
        if score_mod is not None:
            self._all = [scores.ravel(), *arguments_at(scores.shape, p, j)]
            self._live = (visible & (scores != -np.inf)).ravel()
            self._live &= self._evaluate(np.zeros(scores.shape))[0] != -np.inf
            changed, slopes, _ = self._evaluate(np.ones(scores.shape))
            self.scores = np.where(self._live, changed, -np.inf).reshape(scores.shape)
            self.slopes = np.where(self._live, slopes, 0).reshape(scores.shape)

    def d_learned(self, cotangents):
        return np.zeros(()) if self._learned is None else self._evaluate(cotangents)[2]

    def d_learned_squares(self, squares):
        """The sum of its terms' squares, estimated by giving them random signs."""
        signs = (
            np.random.default_rng(seed).choice([-1, 1], squares.shape)
            for seed in range(4 * (self._learned is not None))
        )
        return sum(self.d_learned(each * np.sqrt(squares)) ** 2 for each in signs) / 4

    def terms(self, of_old_scores):
        """The magnitudes that are rounded on the way to a new score."""
        if self._score_mod is None:
            return of_old_scores
        sizes = abs(np.where(self.scores == -np.inf, 0, self.scores))
        return of_old_scores * np.maximum(abs(self.slopes), 1) + sizes

    def _evaluate(self, cotangents):
        arguments = (np.where(self._live, x, x[self._live.argmax()]) for x in self._all)
        dtype = self._all[0].dtype
        learned = None if self._learned is None else np.asarray(self._learned, dtype)
        cotangents = np.where(self._live, cotangents.ravel(), 0).astype(dtype)
        found = in_precision(dtype, _with_gradients, self._score_mod, cotangents, learned, *arguments)
        return found if self._live.any() else (*found[:2], jax.tree.map(np.zeros_like, found[2]))


@functools.partial(jax.jit, static_argnums=0)
def _with_gradients(score_mod, cotangents, learned, scores, *arguments):
    def changed(scores, learned):
        function = score_mod if learned is None else functools.partial(score_mod, learned)
        return jax.vmap(function)(scores, *arguments).astype(scores.dtype)

    result, pull_back = jax.vjp(changed, scores, learned)
    return result, *pull_back(cotangents)
