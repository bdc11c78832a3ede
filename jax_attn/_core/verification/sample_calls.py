"""The small calls on which a kernel is checked: their sizes and constants.

A cubin serves every length and window, so these are chosen for its tiles, and not after the user's call. They keep all
that would select another cubin.
"""

import enum
import math
from dataclasses import dataclass, replace

from jax_attn._mods.options import Function, MaskMod
from jax_attn._problem.config import Config
from jax_attn._problem.dropout import Dropout
from jax_attn._problem.kernel_use import KernelUse
from jax_attn._problem.masks import DenseMask, Left, Right, Segments
from jax_attn._problem.option import Option, ScoreChange
from jax_attn._problem.passes import BackwardPass
from jax_attn._problem.positions import Positions
from jax_attn._problem.scores import BIAS, Scale, SoftCap
from jax_attn._problem.storage import Pages

_LONG_WALK = 67  # In tiles. A warp looks up 32 at a time, so this leaves room for a batch that is all empty.
_SPLIT_WALK = 21  # One more than ten splits can share evenly.


class Purpose(enum.Enum):
    FULL_TILES = "full tiles, and tiles with one hidden score"
    SPARSE_TILES = "empty tiles, and tiles with one visible score"
    LONG_WALK = "a long row of tiles"


@dataclass(frozen=True)
class SampleSizes:
    use: KernelUse
    purpose: Purpose
    batch: int
    key_heads: int
    group: int
    queries: int
    keys: int
    left: int  # The window's sides, where the call has them.
    right: int

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    @property
    def walks_queries(self) -> bool:
        """Whether a block keeps its keys, as in a backward pass, and not its queries."""
        return _is_backward(self.use)

    @property
    def scale(self) -> float:
        """About the usual one. It is a power of two, so that it rounds no score."""
        return 2.0 ** -round(math.log2(max(self.use.problem.head_dim, 8)) / 2)

    @property
    def has_huge_scores(self) -> bool:
        """A huge score would round what is added to it, and cuDNN's log-sum-exp would lose the row's sum."""
        is_additive = any(change.is_additive for change in self.use.problem.config.find_all(ScoreChange))
        return self.purpose is Purpose.SPARSE_TILES and not is_additive and not self.use.is_cudnn

    @property
    def applied_scale(self) -> float:
        """Huge scores must be rounded by it, to show a compiler that fuses that product with a subtraction."""
        return self.scale * (0.9 if self.has_huge_scores else 1)

    @property
    def config(self) -> Config:
        config = self.use.problem.config
        return replace(config, options=tuple(map(self._with_own_constants, config.options)), winners=(), watcher=None)

    def _with_own_constants(self, option: Option) -> Option:
        if isinstance(option, MaskMod):
            return replace(option, program=option.program.without_table_bounds())
        own: dict[type, Option] = {
            Scale: Scale(self.applied_scale),
            SoftCap: SoftCap(8.0),
            Dropout: Dropout(0.25),
            Left: Left(self.left),
            Right: Right(self.right),
        }
        return own.get(type(option), option)


def sample_sizes(use: KernelUse) -> list[SampleSizes]:
    if use.is_cudnn:
        return [_like_the_call(use)]
    config = use.problem.config
    skips_by_data = any(map(config.find, (Segments, Positions, DenseMask, MaskMod)))
    found = [_full_tiles(use), _sparse_tiles(use)]
    if skips_by_data or use.tile.splits_keys:
        found.append(_long_walk(use, _LONG_WALK if skips_by_data else _SPLIT_WALK))
    return list(map(_for_the_same_cubin, found))


def _full_tiles(use: KernelUse) -> SampleSizes:
    """Both sides of the window, and both lengths, end one score short of a tile."""
    queries, keys, least_group, *_ = use.tile
    down, across = (4, 3) if _is_backward(use) else (3, 4)
    return SampleSizes(
        use,
        Purpose.FULL_TILES,
        batch=2,
        key_heads=1,
        group=max(least_group, 2),
        queries=down * queries - 1,
        keys=across * keys - 1,
        left=2 * queries - 2,
        right=2 * keys - 2,
    )


def _sparse_tiles(use: KernelUse) -> SampleSizes:
    """Both sides of the window reach one score into a tile."""
    queries, keys, least_group, *_ = use.tile
    first_query, first_key = math.ceil(keys / queries) * queries, math.ceil(queries / keys) * keys
    return SampleSizes(
        use,
        Purpose.SPARSE_TILES,
        batch=3,
        key_heads=2,
        group=least_group,
        queries=first_query + 2,
        keys=first_key + 2,
        left=first_query - (keys - 1),
        right=first_key - (queries - 1),
    )


def _long_walk(use: KernelUse, tiles: int) -> SampleSizes:
    """One tile along the axis that a block keeps. Explicit positions need a window, to hide the tiles between."""
    down, across, least_group, *_ = use.tile
    queries, keys = (tiles * down, min(across, 24)) if _is_backward(use) else (min(max(down, 2), 24), tiles * across)
    side = 2 * max(down, across) if use.problem.config.find(Positions) else queries + keys
    # Whether a function's operand differs between heads is part of the cubin, so there must be several.
    key_heads = 2 if least_group == 1 and use.problem.config.find(Function) else 1
    return SampleSizes(use, Purpose.LONG_WALK, 2, key_heads, least_group, queries, keys, side, side)


def _like_the_call(use: KernelUse) -> SampleSizes:
    """cuDNN picks its code by the shapes and the mask. So the lengths keep their remainders, and causal stays so."""
    problem, config = use.problem, use.problem.config
    queries, keys = (
        min(length, 2 * step + length % step)
        for length, step in ((problem.query_length, use.tile.queries), (problem.key_length, use.tile.keys))
    )
    if problem.query_length <= problem.key_length and queries > keys:
        keys += use.tile.keys
    if problem.query_length > problem.key_length and queries <= keys:
        queries += use.tile.queries
    group, left = min(problem.heads // problem.key_heads, 2), min((config.find(Left) or Left()).side, 150)
    return SampleSizes(use, Purpose.SPARSE_TILES, 3, 2, group, queries, keys, left, right=0)


def _for_the_same_cubin(sizes: SampleSizes) -> SampleSizes:
    problem, keys = sizes.use.problem, sizes.keys
    if (bias := problem.shapes.get(BIAS)) and bias.shape[-1] > 1 and (bias.shape[-1] - keys) % 2:
        keys -= 1  # A bias is loaded in pairs where its rows are even.
    if pages := problem.config.find(Pages):
        keys = math.ceil(keys / pages.size) * pages.size
    return replace(sizes, queries=min(sizes.queries, sizes.use.tile.most_queries or sizes.queries), keys=keys)


def _is_backward(use: KernelUse) -> bool:
    return isinstance(use.pass_, BackwardPass)
