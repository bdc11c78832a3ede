"""`explain`, the public function."""

from jax_attn._api.arguments import PreparedCall
from jax_attn._api.attention import prepare_call
from jax_attn._api.explanation import Explanation, explain_call
from jax_attn._kv_cache import paged


def explain(
    query: object, key: object, value: object, *args: object, arch: str | None = None, **options: object
) -> Explanation:
    """Says which implementation `dot_product_attention` would use, how, and why not the others. Nothing is compiled.

    On a GPU it also says what verification has found of each kernel so far.

    Args:
        query, key, value, *args, **options: those of `dot_product_attention`; or with a `page_table`, of
            `paged_attention`. object array may be a `jax.ShapeDtypeStruct`. If they are sharded, the answer is for one
            device's shard.
        arch: a GPU to ask about, such as "sm_86", present or not. By default, JAX's default device.
    """
    prepare = _prepare_paged_call if "page_table" in options else prepare_call
    return explain_call(prepare, (query, key, value, *args), options, arch)


def _prepare_paged_call(*positional: object, **named: object) -> PreparedCall:
    return paged.prepare(paged.bind_arguments(*positional, **named))[0]
