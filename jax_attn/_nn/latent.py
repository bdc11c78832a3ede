"""`LatentAttention` without a framework: which sublayers it has, and what it computes with them."""

import jax.numpy as jnp
from jax import Array

from jax_attn._api import checks
from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.spec import checked_size
from jax_attn._nn.call import ModuleCall
from jax_attn._nn.latent_forms import LatentForms
from jax_attn._nn.multi_head import Attend
from jax_attn._nn.settings import LatentAttributes, spec_of
from jax_attn._nn.sublayers import Dense, Norm, Projector, Sublayers, checked_epsilon, describe_output, require_features


def describe(module: LatentAttributes, features: int) -> Sublayers:
    """Checks the module's attributes. `features` is the size of the input's last axis."""
    names = ("num_heads", "kv_lora_rank", "qk_nope_head_dim", "value_head_dim")
    heads, rank, content_dim, value_dim = (checked_size(name, getattr(module, name)) for name in names)
    if (rope_dim := checks.integer("qk_rope_head_dim", module.qk_rope_head_dim)) < 0 or rope_dim % 2:
        raise ValueError(f"`qk_rope_head_dim` must be even and not negative, got {rope_dim}.")
    out_features = features if module.out_features is None else checked_size("out_features", module.out_features)
    epsilon, query_shape = checked_epsilon(module), (heads, content_dim + rope_dim)
    spec_of(module)

    sublayers: Sublayers
    if module.q_lora_rank is None:
        sublayers = {"query": Dense("heads", (features,), query_shape, use_bias=False)}
    else:
        query_rank = checked_size("q_lora_rank", module.q_lora_rank)
        sublayers = {
            "query_down": Dense("down", (features,), (query_rank,), module.use_bias),
            "query_ln": Norm("rms", query_rank, epsilon),
            "query_up": Dense("heads", (query_rank,), query_shape, use_bias=False),
        }
    return sublayers | {
        "kv_down": Dense("down", (features,), (rank + rope_dim,), module.use_bias),
        "kv_ln": Norm("rms", rank, epsilon),
        "key_up": Dense("heads", (rank,), (heads, content_dim), use_bias=False, is_bare_kernel=True),
        "value_up": Dense("heads", (rank,), (heads, value_dim), use_bias=False, is_bare_kernel=True),
        **describe_output(module, (heads, value_dim), features, out_features, module.use_bias, gate_bias=False),
    }


def apply(
    module: LatentAttributes, projector: Projector, inputs: Array, call: ModuleCall, attend: Attend
) -> AttentionResult:
    """Projects the `inputs` to queries and latent vectors, applies attention, and projects the result."""
    if call.shared_kv is not None or call.options.get("return_kv"):
        raise NotImplementedError("`LatentAttention` cannot share its keys. Leave `shared_kv` and `return_kv` out.")
    require_features("inputs", inputs, *projector.dense_layers["kv_down"].in_features)
    if module.q_lora_rank is None:
        query = projector.dense("query", inputs)
    else:
        query = projector.dense("query_up", projector.norm("query_ln", projector.dense("query_down", inputs)))
    latent, rotary = jnp.split(projector.dense("kv_down", inputs), [module.kv_lora_rank], axis=-1)
    latent = projector.norm("kv_ln", latent)
    key = jnp.concatenate([latent, rotary], axis=-1)

    # To RoPE and to the cache this is MQA: one key head, whose leading features are also the value.
    heads = [projector.in_layout(x) for x in (query, key[..., None, :], latent[..., None, :])]
    attended = attend(heads, call._replace(latent=LatentForms(module, projector)))
    return attended._replace(output=projector.output(attended.output, inputs)).as_result()
