"""The sizes and constants of the samples: the small calls on which a kernel is checked.

A cubin serves every length and window, so these are chosen to suit its tiles, whatever the user's call has. They keep
every property of that call which would select another cubin.
"""

import enum
import math
from dataclasses import dataclass, replace

import numpy as np

from jax_attn._mods.options import MaskMod, Mod
from jax_attn._problem import Config, Operand, Option
from jax_attn._problem.dropout import Dropout
from jax_attn._problem.kernel_use import KernelUse
from jax_attn._problem.masks import DenseMask, Left, Right, Segments
from jax_attn._problem.option import ScoreChange
from jax_attn._problem.passes import BackwardPass
from jax_attn._problem.positions import Positions
from jax_attn._problem.scores import BIAS, Scale, SoftCap
from jax_attn._problem.sparse import ChosenKeys
from jax_attn._problem.storage import Pages

HostArrays = dict[Operand, np.ndarray]

_LONG_LOOP_TILES = 67  # A warp looks up 32 tiles' masks at a time, so this leaves room for 32 that are all empty.
_SPLIT_KV_TILES = 21  # One more than ten splits can share evenly.
_PAGED_SPLIT_KV_TILES = 41  # Likewise, where a split may have to be four tiles long.


class Scenario(enum.Enum):
    """What a sample tests. The values are for error messages."""

    FULL_TILES = "full tiles, and tiles with one hidden score"
    SPARSE_TILES = "empty tiles, and tiles with one visible score"
    LONG_LOOP = "a long row of tiles"


@dataclass(frozen=True)
class SampleSpec:
    kernel: KernelUse
    scenario: Scenario
    queries: int
    keys: int
    window: tuple[int, int]  # The left and the right side, where the call has them.
    group: int  # Query heads for each KV head.
    key_heads: int
    entries: int = 0  # In sparse attention, the length of a list and the keys in each of its entries.
    block_size: int = 1

    @property
    def batch(self) -> int:
        """The third example holds the extreme cases: see sample_masks.py."""
        return 3 if self.scenario is Scenario.SPARSE_TILES else 2

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    @property
    def is_split_tf32(self) -> bool:
        return self.kernel.problem.needs_split_tf32

    @property
    def scale(self) -> float:
        """The power of two that is nearest to the default scale. It rounds no score."""
        return 2.0 ** -round(math.log2(max(self.kernel.problem.head_dim, 8)) / 2)

    @property
    def has_huge_scores(self) -> bool:
        """Not if a term is added, which they would round away; nor for cuDNN, whose log-sum-exp loses the sum."""
        is_additive = any(change.is_additive for change in self.kernel.problem.config.find_all(ScoreChange))
        return self.scenario is Scenario.SPARSE_TILES and not is_additive and not self.kernel.is_cudnn

    @property
    def applied_scale(self) -> float:
        """It must round huge scores, to expose a compiler that fuses that product with a subtraction."""
        return self.scale * (0.9 if self.has_huge_scores else 1)

    @property
    def skips_by_data(self) -> bool:
        return _skips_by_data(self.kernel)

    @property
    def config(self) -> Config:
        """The user's call's, with the sample's constants."""
        options = (Scale(self.applied_scale), SoftCap(8.0), Dropout(0.25), Left(self.window[0]), Right(self.window[1]))
        by_type: dict[type, Option] = {type(option): option for option in (*options, ChosenKeys(self.block_size))}
        config = self.kernel.problem.config

        def for_sample(option: Option) -> Option:
            if isinstance(option, MaskMod):
                return replace(option, program=option.program.without_table_bounds())
            return by_type.get(type(option), option)

        return replace(config, options=tuple(map(for_sample, config.options)), winners=(), watcher=None)


def sample_specs(kernel: KernelUse) -> list[SampleSpec]:
    if kernel.is_cudnn:
        return [_for_cudnn(kernel)]
    if kernel.problem.config.find(ChosenKeys):
        return list(map(_fit_to_cubin, _with_lists(kernel)))
    specs = [_full_tiles(kernel), _sparse_tiles(kernel)]
    if _skips_by_data(kernel):
        specs.append(_long_loop(kernel, _LONG_LOOP_TILES))
    elif kernel.tile.splits_keys:
        specs.append(
            _long_loop(kernel, _PAGED_SPLIT_KV_TILES if kernel.problem.config.find(Pages) else _SPLIT_KV_TILES)
        )
    return list(map(_fit_to_cubin, specs))


def _skips_by_data(kernel: KernelUse) -> bool:
    return any(map(kernel.problem.config.find, (Segments, Positions, DenseMask, MaskMod)))


def _full_tiles(kernel: KernelUse) -> SampleSpec:
    """Both sides of the window, and both lengths, end one score short of a tile."""
    tile, (down, across) = kernel.tile, (4, 3) if isinstance(kernel.pass_, BackwardPass) else (3, 4)
    queries, keys, window = down * tile.queries - 1, across * tile.keys - 1, (2 * tile.queries - 2, 2 * tile.keys - 2)
    return SampleSpec(kernel, Scenario.FULL_TILES, queries, keys, window, max(tile.least_group, 2), key_heads=1)


def _sparse_tiles(kernel: KernelUse) -> SampleSpec:
    """Both sides of the window reach one score into a tile."""
    queries, keys, group, *_ = kernel.tile
    first_query, first_key = math.ceil(keys / queries) * queries, math.ceil(queries / keys) * keys
    window = (first_query - (keys - 1), first_key - (queries - 1))
    return SampleSpec(kernel, Scenario.SPARSE_TILES, first_query + 2, first_key + 2, window, group, key_heads=2)


def _long_loop(kernel: KernelUse, tiles: int) -> SampleSpec:
    """Many `tiles` along the axis that the kernel's main loop runs over, and one along the other."""
    (down, across, group, *_), config = kernel.tile, kernel.problem.config
    is_backward = isinstance(kernel.pass_, BackwardPass)
    queries, keys = (tiles * down, min(across, 24)) if is_backward else (min(max(down, 2), 24), tiles * across)
    side = 2 * max(down, across) if config.find(Positions) else queries + keys  # Positions hide tiles by the window.
    # Whether a user's function has operands that differ between heads is part of the cubin, so there must be several.
    key_heads = 2 if group == 1 and config.find(Mod) else 1
    return SampleSpec(kernel, Scenario.LONG_LOOP, queries, keys, (side, side), group, key_heads)


def _with_lists(kernel: KernelUse) -> list[SampleSpec]:
    """A tile's keys are places in a list. The lists end within a tile, and blocks of keys straddle the tiles."""
    _, tile, heads, splits_keys, _ = kernel.tile
    keys = 3 * tile + 1  # The last block is incomplete.
    specs = [
        SampleSpec(kernel, Scenario.FULL_TILES, 3, keys, (keys, keys), heads, key_heads=2, entries=3 * tile - 1),
        SampleSpec(kernel, Scenario.SPARSE_TILES, 5, keys, (2 * tile, tile), 2 * heads, 2, tile + 1, block_size=3),
    ]
    if splits_keys:
        specs.append(SampleSpec(kernel, Scenario.LONG_LOOP, 3, keys, (keys, keys), heads, 1, _SPLIT_KV_TILES * tile))
    return specs


def _for_cudnn(kernel: KernelUse) -> SampleSpec:
    """cuDNN picks its code by the shapes and the mask. So the lengths keep their remainders, and causal stays so."""
    problem, tile = kernel.problem, kernel.tile
    queries = min(problem.query_length, 2 * tile.queries + problem.query_length % tile.queries)
    keys = min(problem.key_length, 2 * tile.keys + problem.key_length % tile.keys)
    if problem.query_length <= problem.key_length and queries > keys:
        keys += tile.keys
    if problem.query_length > problem.key_length and queries <= keys:
        queries += tile.queries
    group, left = min(problem.heads // problem.key_heads, 2), min((problem.config.find(Left) or Left()).side, 150)
    return SampleSpec(kernel, Scenario.SPARSE_TILES, queries, keys, (left, 0), group, key_heads=2)


def _fit_to_cubin(spec: SampleSpec) -> SampleSpec:
    """Adjusts the lengths so that the sample selects the same cubin as the user's call."""
    problem, keys = spec.kernel.problem, spec.keys
    if (bias := problem.shapes.get(BIAS)) and bias.shape[-1] > 1 and (bias.shape[-1] - keys) % 2:
        keys -= 1  # A bias is loaded in pairs where its rows are even.
    if pages := problem.config.find(Pages):
        keys = math.ceil(keys / pages.size) * pages.size
    return replace(spec, queries=min(spec.queries, spec.kernel.tile.most_queries or spec.queries), keys=keys)
