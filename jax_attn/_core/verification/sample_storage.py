"""Lays a sample's dense keys and values out as a cache stores them: quantised, in pages, in a stack of layers."""

import math

import numpy as np

from jax_attn._core.verification.sample_specs import HostArrays, SampleSpec
from jax_attn._problem.masks import LEFT_SIDES, Left
from jax_attn._problem.operands import KEY, VALUE
from jax_attn._problem.positions import OFFSETS
from jax_attn._problem.storage import LAYER_INDICES, PAGE_TABLE, SCALES_OF, Latent, Layers, Pages, with_latent_values

_SCALES = {KEY: (1 / 4, 1 / 8), VALUE: (1 / 16, 1 / 32)}  # With these, int8 and float8 hold the keys exactly.


def to_stored_form(spec: SampleSpec, rng: np.random.Generator, dense: HostArrays) -> HostArrays:
    """`dense` has [B,S,K,D] keys and values that are NaN beyond each length. No two examples share a page."""
    config, real = spec.config, spec.kernel.problem.shapes
    arrays = {operand: dense[operand] for operand in (KEY, VALUE)}
    if config.find(Pages) and (window := config.find(Left)) and OFFSETS in real:
        # Keys before the first query's window count as freed, so they too may hold anything.
        freed = dense[OFFSETS] - (dense[LEFT_SIDES] if window.operands else window.side)
        is_freed = (np.arange(spec.keys) < freed[:, None])[..., None, None]
        arrays = {operand: np.where(is_freed, np.nan, x) for operand, x in arrays.items()}
    for operand, scales in SCALES_OF.items():
        if scales in real:
            arrays[scales] = rng.choice(_SCALES[operand], (*arrays[operand].shape[:-1], 1))
            arrays[operand] = arrays[operand] / arrays[scales]
        if real[operand].dtype == np.int8:
            arrays[operand] = np.nan_to_num(arrays[operand], nan=127).round().clip(-127, 127)
    if config.find(Latent):
        arrays = with_latent_values(arrays)

    table = np.zeros((0, 0), np.int64)
    if pages := config.find(Pages):
        table = rng.permutation(spec.batch * spec.keys // pages.size).reshape(spec.batch, -1)
        pools = {operand: 1 if spec.kernel.problem.is_shared(operand) else spec.batch for operand in SCALES_OF}
        pools |= {scales: pools[operand] for operand, scales in SCALES_OF.items()}
        arrays = {operand: np.repeat(_to_pages(x, table), pools[operand], axis=0) for operand, x in arrays.items()}
    if config.find(Layers):  # The layer to read follows one with other numbers.
        arrays = {operand: np.stack([np.roll(x, 1, axis=1), x]) for operand, x in arrays.items()}
    return arrays | {PAGE_TABLE: table, LAYER_INDICES: np.ones(spec.batch, np.int32)}


def _to_pages(x: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Returns a pool of [1, slots, K, D], with the pages where `table` says."""
    pages = x.reshape(table.size, -1, *x.shape[2:])[np.argsort(table.ravel())]
    return pages.reshape(1, math.prod(x.shape[:2]), *x.shape[2:])
