"""`explain`, the public function."""

from jax_attn._api import sparse, top_keys, varlen
from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import prepare_call
from jax_attn._api.explanation import Explanation, explain_call
from jax_attn._kv_cache import paged


def explain(
    query: object, key: object, value: object, *args: object, arch: str | None = None, **options: object
) -> Explanation:
    """Says which implementation a call would use, and why the others would not be used. It compiles nothing.

    Pass the arguments that you would pass to `dot_product_attention`. With the keyword `page_table` they are those of
    `paged_attention`, with the keyword `cu_seqlens_q` those of `varlen_attention`, and otherwise with the keyword
    `indices` those of `sparse_attention`. With an integer in the third place, they are those of `top_keys`. Any array
    may be a `jax.ShapeDtypeStruct`. For sharded arrays, the answer describes one device's shard.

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
    prepare = sparse.prepare_call if "indices" in options else prepare_call
    prepare = _prepare_paged_call if "page_table" in options else prepare
    prepare = varlen.prepare if "cu_seqlens_q" in options else prepare
    prepare = top_keys.prepare_call if isinstance(value, int) else prepare
    return explain_call(prepare, (query, key, value, *args), options, arch)


def _prepare_paged_call(*positional: object, **named: object) -> PreparedCall:
    return paged.prepare(paged.bind_arguments(*positional, **named))[0]
