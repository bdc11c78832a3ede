"""`explain`, the public function."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_attn._api import sparse, top_keys, varlen
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import prepare_call
from jax_attn._api.explanation import Explanation, explain_call
from jax_attn._kv_cache import paged


def explain(
    query: object, key: object, value: object = None, *args: object, arch: str | None = None, **options: object
) -> Explanation:
    """Says which implementation a call would use, and why the others would not be used. It compiles nothing.

    Pass the arguments that you would pass to `dot_product_attention`. With the keyword `page_table` they are those of
    `paged_attention`, with the keyword `cu_seqlens_q` those of `varlen_attention`, and otherwise with `indices` those
    of `sparse_attention`, or with `count` those of `top_keys`. Any array may be a `jax.ShapeDtypeStruct`. For sharded
    arrays, the answer describes one device's shard.

    Args:
        query: The call's query.
        key: The call's keys, or its key pages.
        value: The call's values, its value pages, or its `count`.
        *args: The call's other positional arguments.
        arch: A GPU to ask about, such as `"sm_86"`. It need not be present. The default is JAX's default device.
        **options: The call's keyword arguments.

    Returns:
        The answer. Print it, or read its fields.
    """
    if "count" in options and value is None:
        value = options.pop("count")
    if len(args) == 1 and _axes_of_integers(args[0]) and "indices" not in options:  # A bias never holds integers.
        options["indices"], args = args[0], ()
    prepare = sparse.prepare_call if "indices" in options else prepare_call
    prepare = _prepare_paged_call if "page_table" in options else prepare
    prepare = varlen.prepare if "cu_seqlens_q" in options else prepare
    prepare = top_keys.prepare_call if _axes_of_integers(value) == 0 else prepare
    return explain_call(prepare, (query, key, value, *args), options, arch)


def _axes_of_integers(x: Any) -> int | None:
    """How many axes an integer or an array of them has. None for anything else."""
    return np.ndim(x) if isinstance(x, int) or jnp.issubdtype(getattr(x, "dtype", object), jnp.integer) else None


def _prepare_paged_call(*positional: object, **named: object) -> PreparedCall:
    return paged.prepare(paged.bind_arguments(*positional, **named))[0]
