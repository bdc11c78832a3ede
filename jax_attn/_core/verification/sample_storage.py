"""Lays a sample's dense keys and values out as a cache stores them: quantised, in pages, in a stack of layers."""

import math

import numpy as np

from jax_attn._core.verification.sample_calls import SampleSizes
from jax_attn._core.verification.sample_masks import HostArrays
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.storage import LAYER_INDICES, PAGE_TABLE, SCALES_OF, Latent, Layers, Pages, with_latent_values

_SCALES = {KEY: (1 / 4, 1 / 8), VALUE: (1 / 16, 1 / 32)}  # With these, int8 and float8 hold the keys exactly.


def as_stored(sizes: SampleSizes, rng: np.random.Generator, key: np.ndarray, value: np.ndarray) -> HostArrays:
    """From [B,S,K,D] arrays, in which NaN marks what lies beyond a length. Pools have a page for each example's own."""
    config, given = sizes.config, sizes.use.problem.shapes
    found = {KEY: key, VALUE: value}
    for name, scales in SCALES_OF.items():
        if scales in given:
            found[scales] = rng.choice(_SCALES[name], (*found[name].shape[:-1], 1))
            found[name] = found[name] / found[scales]
        if given[name].dtype == np.int8:
            found[name] = np.nan_to_num(found[name], nan=127).round().clip(-127, 127)
    if config.find(Latent):
        found = with_latent_values(found)

    table = np.zeros((0, 0), np.int64)
    if pages := config.find(Pages):
        table = rng.permutation(sizes.batch * sizes.keys // pages.size).reshape(sizes.batch, -1)
        pools = {name: 1 if sizes.use.problem.is_shared(name) else sizes.batch for name in SCALES_OF}
        pools |= {scales: pools[name] for name, scales in SCALES_OF.items()}
        found = {name: np.repeat(_in_pages(x, table), pools[name], axis=0) for name, x in found.items()}
    if config.find(Layers):  # The layer to read follows one with other numbers.
        found = {name: np.stack([np.roll(x, 1, axis=1), x]) for name, x in found.items()}
    return found | {PAGE_TABLE: table, LAYER_INDICES: np.ones(sizes.batch, np.int32)}


def _in_pages(x: np.ndarray, table: np.ndarray) -> np.ndarray:
    """[1, slots, K, D]"""
    pages = x.reshape(table.size, -1, *x.shape[2:])[np.argsort(table.ravel())]
    return pages.reshape(1, math.prod(x.shape[:2]), *x.shape[2:])
