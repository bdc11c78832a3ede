"""`varlen_attention` in the guise of a padded call, so that the references for padded batches can judge it."""

import jax.numpy as jnp
import numpy as np

import jax_attn
from support.harness import make_inputs, taking_learned


def bounds_of(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def pack(padded, lengths, spare=0):
    """[B,T,...] to [tokens + spare,...], with NaN in the spare rows."""
    rows = jnp.concatenate([padded[example, :length] for example, length in enumerate(lengths)])
    return jnp.concatenate([rows, jnp.full((spare, *rows.shape[1:]), np.nan, rows.dtype)])


def unpack(packed, lengths, longest):
    """Padding takes the first spare row, which tests that too."""
    token = np.arange(longest)
    rows = np.where(token < np.c_[lengths], bounds_of(lengths)[:-1, None] + token, sum(lengths))
    return packed[rows]


def padded_case(query_lengths, key_lengths=None, *, spare=3, heads_first=False, **sizes):
    """Returns a padded batch's inputs, and a function that serves those by `varlen_attention`."""
    of_keys = query_lengths if key_lengths is None else key_lengths
    inputs = make_inputs(len(query_lengths), max(query_lengths), max(of_keys), **sizes)
    inputs |= {"query_seq_lengths": tuple(query_lengths), "key_value_seq_lengths": tuple(of_keys)}
    inputs["causal_alignment"] = "bottom_right"

    def attend(query, key, value, **options):
        for name in ("query_seq_lengths", "key_value_seq_lengths", "causal_alignment", "time_major", "heads_first"):
            options.pop(name, None)
        packed = pack(query, query_lengths, spare), pack(key, of_keys, spare + 2), pack(value, of_keys, spare + 2)
        bounds = [jnp.asarray(bounds_of(lengths)) for lengths in (query_lengths, key_lengths) if lengths is not None]
        swapped = (lambda x: x.swapaxes(0, 1)) if heads_first else (lambda x: x)
        results = jax_attn.varlen_attention(*map(swapped, packed), *bounds, heads_first=heads_first, **options)
        return tuple(unpack(swapped(x), query_lengths, query.shape[1]) for x in results)

    return inputs, taking_learned(attend)
