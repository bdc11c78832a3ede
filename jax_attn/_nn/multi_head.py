"""`MultiHeadAttention` without a framework: which sublayers it has, and what it computes with them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_attn._api.running import AttentionResult
from jax_attn._kv_cache.spec import checked_size
from jax_attn._nn.call import ModuleCall
from jax_attn._nn.forward import Attended
from jax_attn._nn.settings import AttentionModule, MultiHeadAttributes, QkNorm, spec_of
from jax_attn._nn.shared_kv import open_shared
from jax_attn._nn.sublayers import Dense, Norm, Projector, Sublayers, checked_epsilon, describe_output, require_features

Attend = Callable[[Sequence[Array], ModuleCall], Attended]  # `run_attention` with the module's cache.


class MultiHeadModule(MultiHeadAttributes, AttentionModule):
    """Either `MultiHeadAttention`, with the attributes that this file reads."""

    num_heads: int
    num_kv_heads: Any  # An int or None, like the next two. NNX's own layer declares them as int.
    qkv_features: Any
    out_features: Any
    value_head_dim: int | None
    use_bias: bool


def describe(module: MultiHeadModule, features: Sequence[int], qk_norm: QkNorm | None) -> Sublayers:
    """Checks the module's attributes. `features` are the last axes of `inputs_q`, `inputs_k` and `inputs_v`."""
    heads = checked_size("num_heads", module.num_heads)
    key_heads = heads if module.num_kv_heads is None else checked_size("num_kv_heads", module.num_kv_heads)
    total = module.qkv_features or features[0]
    if total % heads:
        raise ValueError(f"`qkv_features`, by default the input's, is {total}: no multiple of `num_heads`, {heads}.")
    if heads % key_heads:
        raise ValueError(f"`num_heads` must be a multiple of `num_kv_heads`, got {heads} and {key_heads}.")
    dim = total // heads
    value_dim = dim if module.value_head_dim is None else checked_size("value_head_dim", module.value_head_dim)
    if module.key_is_value and value_dim != dim:
        raise ValueError(f"With `key_is_value`, `value_head_dim` must be the head dim, {dim}. Leave it out.")
    for name in ("key_is_value", "value_norm", "cache_spec") if module.use_shared_kv else ():
        if getattr(module, name):
            raise ValueError(
                f"With `use_shared_kv` a layer makes no keys or values. Set `{name}` on the one that does."
            )

    shapes = {"query": (heads, dim), "key": (key_heads, dim), "value": (key_heads, value_dim)}
    projected = list(shapes)[: 1 if module.use_shared_kv else 2 if module.key_is_value else 3]
    sublayers: Sublayers = {
        name: Dense("heads", (size,), shapes[name], module.use_bias)
        for name, size in zip(projected, features, strict=False)
    }
    epsilon = checked_epsilon(module)
    if qk_norm is not None:
        sublayers |= {f"{name}_ln": Norm(qk_norm, dim, epsilon) for name in projected[:2]}
    if module.value_norm:
        sublayers["value_ln"] = Norm("rms", value_dim, epsilon, use_scale=False)
    if module.norm_epsilon is not None and qk_norm is None and not module.value_norm:
        raise ValueError("`norm_epsilon` needs a norm. Set `qk_norm` or `value_norm`, or leave it out.")
    out_features = module.out_features or features[0]
    return sublayers | describe_output(
        module, (heads, value_dim), features[0], out_features, module.use_bias, gate_bias=module.use_bias
    )


def inputs_to_project(
    module: MultiHeadModule, decode: bool | None, inputs_q: Array, inputs_k: Array | None, inputs_v: Array | None
) -> list[Array]:
    """The three inputs with Flax's defaults; or just the first, if a cross cache or another layer has the keys."""
    if inputs_k is None and inputs_v is not None:
        raise ValueError("`inputs_v` was given without `inputs_k`. If they are the same, pass it as `inputs_k` alone.")
    if inputs_v is not None and jnp.result_type(inputs_v) == jnp.bool:
        raise TypeError("`inputs_v`, the third argument, is boolean. If it is a mask, pass it as `mask=`.")
    if module.use_shared_kv and inputs_k is not None:
        raise ValueError("With `use_shared_kv` a layer projects no keys. Pass `shared_kv=`, and leave `inputs_k` out.")
    if module.key_is_value and inputs_v is not None and inputs_v is not inputs_k:
        raise ValueError("With `key_is_value` the values come from `inputs_k`. Leave `inputs_v` out.")
    if inputs_k is None:
        return [inputs_q] * (1 if module.use_shared_kv or (decode and spec_of(module).kind == "cross") else 3)
    return [inputs_q, inputs_k, inputs_k if inputs_v is None else inputs_v]


def apply(
    module: MultiHeadModule, projector: Projector, inputs: Sequence[Array], call: ModuleCall, attend: Attend
) -> AttentionResult:
    """Projects the `inputs` to heads, applies attention, and projects the result."""
    _check_shared_kv(module, projector, call)
    projected: list[Array] = []
    for name, x in zip(("query", "key", "value"), inputs, strict=False):
        if name == "value" and module.key_is_value:
            projected.append(projected[-1])  # The key before its norm and RoPE.
        else:
            require_features(f"inputs_{name[0]}", x, *projector.dense_layers[name].in_features)
            projected.append(projector.dense(name, x))
    norms = zip(("query_ln", "key_ln", "value_ln"), projected, strict=False)
    attended = attend([projector.in_layout(projector.norm(name, x)) for name, x in norms], call)
    return attended._replace(output=projector.output(attended.output, inputs[0])).as_result()


def _check_shared_kv(module: MultiHeadModule, projector: Projector, call: ModuleCall) -> None:
    if call.shared_kv is None:
        if module.use_shared_kv:
            raise ValueError("With `use_shared_kv`, pass `shared_kv`: what another layer returns for `return_kv=True`.")
        return
    if not module.use_shared_kv:
        raise ValueError("This layer has keys of its own. To read `shared_kv`, construct it with `use_shared_kv=True`.")
    found = open_shared(call.shared_kv, projector.layout).head_shape(projector.layout)
    dim, value_dim = projector.dense_layers["query"].features[-1], projector.dense_layers["out"].in_features[-1]
    if found != (wanted := (module.num_kv_heads or found[0], dim, value_dim)):
        raise ValueError(
            f"The (`num_kv_heads`, head dim, `value_head_dim`) of `shared_kv` are {found}, but this layer's are "
            f"{wanted}. Give both layers the same."
        )
