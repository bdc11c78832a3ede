"""Errors for the integers of a paged call whose values are known, because they are not traced.

Traced values cannot raise. `PagedBatch.are_valid` judges them by the same rules, and the sequence then gets NaN.
"""

from collections.abc import Mapping

import numpy as np

from jax_attn._api import integers
from jax_attn._kv_cache.page_table import PagedBatch, PoolShape


def require_valid_batch(
    given: Mapping[str, object],
    batch: PagedBatch,
    pool: PoolShape,
    call_rows: int,
    lookback: int | None,
    rows_are_tokens: bool,
) -> None:
    """Checks whichever of the arguments in `given` are known. Their types and shapes have been checked already.

    `call_rows` is the length of the call's token axis. `lookback` is None if it is traced. See `PagedBatch.are_valid`.
    """
    sequences, entries = batch.page_table.shape
    table, lengths = (_known(given[name]) for name in ("page_table", "key_value_seq_lengths"))
    rows = _rows_of_each_sequence(given, call_rows)
    if lengths is None or rows is None or not all(isinstance(size, int) for size in (sequences, entries, *pool[1:])):
        return
    lengths, rows = (np.broadcast_to(x, sequences).clip(0) for x in (lengths, rows))

    for at in np.flatnonzero(rows_are_tokens & (lengths < rows)):
        raise ValueError(
            f"`key_value_seq_lengths` gives sequence {at} a length of {lengths[at]}, but this call has {rows[at]} of "
            "its tokens. Count them in the length. For padding or an idle sequence, pass `query_seq_lengths`."
        )
    for at in np.flatnonzero((rows > 0) & (lengths > entries * pool.page_size)):
        raise ValueError(
            f"`key_value_seq_lengths` gives sequence {at} a length of {lengths[at]}, but `page_table` has room for "
            f"{entries * pool.page_size} tokens, in pages of {pool.page_size}. Widen the table."
        )
    if table is None or lookback is None:
        return
    is_missing = pool.missing_pages(table, lengths - rows - lookback, lengths) & (rows > 0)[:, None]
    for at, entry in np.argwhere(is_missing):
        raise ValueError(
            f"`page_table[{at}, {entry}]` is {table[at, entry]}, but this call needs that page, and the pool's are "
            f"numbered from 0 to {pool.pages - 1}. Give the sequence a page there."
        )


def _rows_of_each_sequence(given: Mapping[str, object], call_rows: int) -> np.ndarray | None:
    if not isinstance(call_rows, int):  # A symbolic size of `jax.export`.
        return None
    if given["query_starts"] is None:
        rows = _known(call_rows if given.get("query_seq_lengths") is None else given["query_seq_lengths"])
        return None if rows is None else rows.clip(0, call_rows)
    if (starts := _known(given["query_starts"])) is None:
        return None
    for at in np.flatnonzero((np.diff(starts, prepend=0) < 0) | (starts > call_rows)):
        raise ValueError(
            f"`query_starts` must never fall, and must lie from 0 to the call's {call_rows} rows; but entry {at} is "
            f"{starts[at]}. For a sequence with no rows, repeat the entry before."
        )
    return np.diff(starts)


def _known(value: object) -> np.ndarray | None:
    """The values clamped to int32, as the kernels see them, but in int64 so that no difference wraps around."""
    found = integers.if_known(value)
    return None if found is None else found.astype(float).clip(integers.INT32.min, integers.INT32.max).astype(np.int64)
