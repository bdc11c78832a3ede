"""The lists of keys in a sample of sparse attention, batch-major."""

import numpy as np

from jax_attn._core.verification.sample_specs import HostArrays, SampleSpec, Scenario
from jax_attn._problem.operands import KEY, VALUE

_INT32 = np.iinfo(np.int32)


def draw_lists(spec: SampleSpec, rng: np.random.Generator, arrays: HostArrays) -> np.ndarray:
    """Returns lists with repeats. No list names the second block, whose keys and values in `arrays` become NaN.

    With full tiles each key head has its own lists, and only the last example has empty entries. Otherwise all heads
    share a list, of which a fifth of the entries are out of range, and a run of them that fills whole tiles.
    """
    is_full, size = spec.scenario is Scenario.FULL_TILES, spec.block_size
    blocks = -(-spec.keys // size)
    shape = (spec.batch, spec.queries, spec.key_heads if is_full else 1, spec.entries)
    entries = rng.choice(np.delete(np.arange(blocks), 1), shape)
    for operand in (KEY, VALUE):
        arrays[operand][:, size : 2 * size] = np.nan

    is_empty = rng.random(shape) < 0.2
    if is_full:
        is_empty[:-1] = False
    else:
        is_empty[:, 1::2, :, 2 : 3 + 2 * spec.kernel.tile.keys // size] = True
        is_empty[:, -1] = True
    # The last of these would name a key if its product with the block size wrapped around.
    out_of_range = [-1, blocks, _INT32.min, _INT32.max, min(2**32 // size + 1, _INT32.max)]
    return np.where(is_empty, rng.choice(out_of_range, shape), entries)
