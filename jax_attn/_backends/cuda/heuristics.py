"""When the forward kernels pack several heads into a tile (pack-GQA), and split the keys between blocks (split-KV)."""

from jax_attn._backends.cuda import chosen_keys
from jax_attn._backends.cuda.gpus import gpu_of
from jax_attn._backends.cuda.tiles import Tiles, ceil_div
from jax_attn._problem import Problem
from jax_attn._problem.operands import OUTPUT
from jax_attn._problem.softmax import BatchInvariant
from jax_attn._problem.sparse import ChosenKeys
from jax_attn._problem.storage import Pages, Ragged

_MAX_SPLITS, _MAX_PARTIAL_BYTES = 128, 128 << 20


def heads_to_pack(problem: Problem, rows: int) -> int:
    """How many heads to pack into tiles of `rows` rows: more than one only if that saves a tenth of the tiles."""

    def tiles_per_head(packed: int) -> float:
        return ceil_div(problem.query_length * packed, rows) / packed

    group = problem.heads // problem.key_heads
    best = min((packed for packed in (1, 2, 4, 8) if group % packed == 0), key=tiles_per_head)
    return best if tiles_per_head(best) < 0.9 * tiles_per_head(1) else 1


def heads_to_pack_for_a_cache(problem: Problem, rows: int) -> int:
    """The most heads that leave at most a tenth of a tile's `rows` over. The more, the less often the cache is read."""
    group = problem.heads // problem.key_heads
    return max(packed for packed in range(1, rows + 1) if group % packed == 0 and rows % packed <= rows // 10)


def average_queries(problem: Problem) -> int:
    """How many queries a sequence has, as far as the shapes tell."""
    sequences = problem.batch_shape()[-1] if problem.config.find(Ragged) else 1
    return max(problem.query_length // sequences, 1)


def key_splits(problem: Problem, resident_blocks: int, rows: int, packed_heads: int) -> int:
    """The number of splits for split-KV, on a GPU that holds `resident_blocks` blocks at once.

    Keys are split only to fill idle multiprocessors, and each split must be long enough to pay for its partial result.
    """
    if problem.config.find(BatchInvariant):  # Splits would round a row differently than a long call does.
        return 1
    blocks = problem.heads // packed_heads
    limit = min(chosen_keys.places(problem) // shortest_split(rows), _MAX_SPLITS)
    if uses_varlen_schedule(problem):  # One sequence may have nearly all the keys.
        limit = min(limit, _MAX_PARTIAL_BYTES // max(4 * problem.results()[OUTPUT].size, 1))
    elif problem.config.find(ChosenKeys):
        blocks *= problem.batch * problem.query_length
    else:
        blocks *= problem.batch * ceil_div(problem.query_length * packed_heads, rows)
    return max(1, min(resident_blocks // max(blocks, 1), limit))


def shortest_split(rows: int) -> int:
    return max(4 * rows, 128)


def uses_varlen_schedule(problem: Problem) -> bool:
    """Whether the forward pass is scheduled by the sequences' run-time lengths, and not by the arrays' shapes."""
    return problem.config.find(Pages) is not None and not problem.config.find(ChosenKeys)


def varlen_shares(problem: Problem, tiles: Tiles) -> int:
    """Into how many equal shares the varlen schedule divides the work of each set of packed heads.

    That is `tiles.splits`, unless the partial results' memory has limited it to fewer than would fill the GPU.
    """
    return max(tiles.splits, gpu_of(problem).multiprocessors * tiles.packed_heads // problem.heads)


def splits_to_tune(splits: int) -> list[int]:
    """The numbers of splits that the tuner tries besides the default, `splits`."""
    return [] if splits == 1 else sorted({1, ceil_div(splits, 4), ceil_div(splits, 2), min(2 * splits, _MAX_SPLITS)})
