"""Where each library attends, and what its arguments mean here.

A translation takes the arguments that are not at their defaults, by name. It returns None to leave the call to a hook
further down, and raises if the call cannot be served.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._flax.attention_fn import boolean, promote


class Translation(NamedTuple):
    arguments: dict[str, Any]  # Of `dot_product_attention`.
    finish: Callable[[Any], Any] = lambda result: result  # To what the original would have returned.
    precision: Any = None


class Hook(NamedTuple):
    library: str
    module: str
    function: str
    translate: Callable[..., Translation | None]


def _refuse(**arguments: Any) -> None:
    for name, x in arguments.items():
        if x is not None:
            raise NotImplementedError(f"a fused kernel cannot apply `{name}`")


def _jax_nn(implementation: str | None = None, **arguments: Any) -> Translation:
    """Keras names an implementation in every call, so neither of the two is a wish to be left alone."""
    if implementation not in (None, "xla", "cudnn"):
        raise NotImplementedError(f"`implementation={implementation!r}` is unknown here")
    if any(isinstance(side, Array) for side in jax.tree.leaves(arguments.get("local_window_size"))):
        raise NotImplementedError("`local_window_size` is an array, where a negative side would mean no limit here")

    def finish(result: Any) -> Any:
        if not isinstance(result, tuple):
            return result
        output, log_sum_exp = result
        return output, jax.lax.stop_gradient(log_sum_exp).astype(output.dtype)

    return Translation(arguments, finish)


def _flax(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    **unknown: Any,
) -> Translation:
    _refuse(sow_weights=module, **unknown)
    inputs = (
        promote_dtype((query, key, value), dtype=dtype) if promote_dtype else promote(query, key, value, dtype=dtype)
    )
    arguments = dict(zip(("query", "key", "value"), inputs, strict=True), bias=bias, mask=boolean(mask))
    if not deterministic and dropout_rate > 0:
        arguments.update(dropout_rate=dropout_rate, dropout_rng=dropout_rng, broadcast_dropout=broadcast_dropout)

    def finish(output: Array) -> Array:
        return output.astype(np.float32) if force_fp32_for_softmax and output.dtype.itemsize < 4 else output

    return Translation(arguments | {"is_causal": is_causal}, finish, precision)


def _equinox(
    query: Array,
    key_: Array,
    value: Array,
    mask: Array | None = None,
    dropout: Any = None,
    key: Array | None = None,
    inference: bool | None = None,
) -> Translation:
    """It attends with one head, under `vmap`."""
    inputs = (x[:, None] for x in promote(query, key_, value, dtype=None))
    arguments: dict[str, Any] = dict(zip(("query", "key", "value"), inputs, strict=True), mask=boolean(mask))
    if dropout is not None and type(dropout).__module__ != "equinox.nn._dropout":
        raise NotImplementedError(f"a fused kernel cannot call a {type(dropout).__name__} for dropout")
    if dropout is not None and not (dropout.inference if inference is None else inference):
        arguments.update(dropout_rate=dropout.p, dropout_rng=key)
    return Translation(arguments, lambda output: output[:, 0])


def _keras(
    self: Any,
    query: Any,
    key: Array,
    value: Array,
    attention_mask: Array | None = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Translation | None:
    """Its layers call `jax.nn` unless they have dropout, return their scores or attend over several axes."""
    if not isinstance(query, Array):
        return None  # Keras runs on another backend.
    if return_attention_scores or getattr(self, "_return_attention_scores", False):
        raise NotImplementedError("a fused kernel cannot apply `return_attention_scores`")
    if query.ndim != 4:
        raise NotImplementedError("the layer attends over several axes, or has several batch axes")
    if not getattr(dropout := self._dropout_layer, "rate", True):
        return None
    if tuple(getattr(self, "_attention_axes", (1,))) != (1,):
        raise NotImplementedError(f"the layer has dropout and `attention_axes={self._attention_axes}`")
    parts = (type(self)._compute_attention, type(self)._masked_softmax, type(self._softmax), type(dropout))
    if not all(part.__module__.startswith("keras.src.") for part in parts) or dropout.noise_shape:
        raise NotImplementedError(f"{type(self).__name__} has scores, a softmax or a dropout of its own")

    arguments = {"query": query, "key": key, "value": value, "is_causal": use_causal_mask}
    arguments["scale"] = getattr(self, "_inverse_sqrt_key_dim", None) or self._inverse_sqrt_head_dim
    if attention_mask is not None:
        mask = jnp.asarray(attention_mask, bool)
        arguments["mask"] = mask[:, None] if mask.ndim == 3 else mask
    if training:
        arguments.update(dropout_rate=dropout.rate, dropout_rng=dropout.seed_generator.next())
    return Translation(arguments, lambda output: (output, None))


_KERAS = "keras.src.layers.attention"
HOOKS = (
    Hook("jax.nn", "jax.nn", "dot_product_attention", _jax_nn),
    Hook("flax.linen", "flax.linen.attention", "dot_product_attention", _flax),
    Hook("flax.nnx", "flax.nnx.nn.attention", "dot_product_attention", _flax),
    Hook("equinox", "equinox.nn._attention", "dot_product_attention", _equinox),
    Hook("keras", f"{_KERAS}.multi_head_attention", "MultiHeadAttention._compute_attention", _keras),
    Hook("keras", f"{_KERAS}.grouped_query_attention", "GroupedQueryAttention._compute_attention", _keras),
)
