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

from jax_attn._api import checks
from jax_attn._integrations.patch.masked_rows import LibraryScores
from jax_attn._nn.attention_fn import promote

_JAX_NN_SCORES = LibraryScores(np.dtype(np.float32), -0.7 * float(np.finfo(np.float32).max))


class Translation(NamedTuple):
    arguments: dict[str, Any]  # Of `dot_product_attention`.
    scores: LibraryScores | None  # None if the library, too, gives zeros to a query that sees no key.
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


def _mask(mask: Any) -> Array | None:
    """Nonzero keeps, whatever the values."""
    return None if mask is None else checks.array("mask", mask).astype(bool)


def _bias(bias: Any, dtype: np.dtype) -> Array | None:
    """As floats. The libraries add a boolean one as zeros and ones."""
    if bias is None:
        return None
    bias = checks.array("bias", bias)
    return bias if jnp.issubdtype(bias.dtype, jnp.inexact) else bias.astype(dtype)


def _lowest_for_hidden(query: Array, bias: Array | None = None) -> LibraryScores:
    """Flax and Equinox compute scores in the query's dtype, and hide a key with that dtype's lowest value."""
    dtype = query.dtype if bias is None else checks.common_dtype(query, bias)
    return LibraryScores(dtype, float(jnp.finfo(query.dtype).min))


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

    bias = _bias(arguments.get("bias"), _JAX_NN_SCORES.dtype)
    return Translation(arguments | {"bias": bias}, _JAX_NN_SCORES, finish)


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
    query, key, value = (
        promote_dtype((query, key, value), dtype=dtype) if promote_dtype else promote(query, key, value, dtype=dtype)
    )
    bias = _bias(bias, query.dtype)
    arguments: dict[str, Any] = {"query": query, "key": key, "value": value, "bias": bias, "mask": _mask(mask)}
    if not deterministic and dropout_rate > 0:
        arguments.update(dropout_rate=dropout_rate, dropout_rng=dropout_rng, broadcast_dropout=broadcast_dropout)

    def finish(output: Array) -> Array:
        return output.astype(np.float32) if force_fp32_for_softmax and output.dtype.itemsize < 4 else output

    return Translation(arguments | {"is_causal": is_causal}, _lowest_for_hidden(query, bias), finish, precision)


def _nnx(**arguments: Any) -> Translation:
    """With a dropout rate of 0 it calls `jax.nn`, and passes no `precision` on."""
    translation = _flax(**arguments)
    return translation if arguments.get("dropout_rate") else translation._replace(scores=_JAX_NN_SCORES, precision=None)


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
    arguments: dict[str, Any] = dict(zip(("query", "key", "value"), inputs, strict=True), mask=_mask(mask))
    if dropout is not None and type(dropout).__module__ != "equinox.nn._dropout":
        raise NotImplementedError(f"a fused kernel cannot call a {type(dropout).__name__} for dropout")
    if dropout is not None and not (dropout.inference if inference is None else inference):
        arguments.update(dropout_rate=dropout.p, dropout_rng=key)
    return Translation(arguments, _lowest_for_hidden(arguments["query"]), lambda output: output[:, 0])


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
    if not self.dropout > 0:
        return None
    dropout = self._dropout_layer
    if tuple(getattr(self, "_attention_axes", (1,))) != (1,):
        raise NotImplementedError(f"the layer has dropout and `attention_axes={self._attention_axes}`")
    parts = (type(self)._compute_attention, type(self)._masked_softmax, type(self._softmax), type(dropout))
    if not all(part.__module__.startswith("keras.src.") for part in parts) or dropout.noise_shape:
        raise NotImplementedError(f"{type(self).__name__} has scores, a softmax or a dropout of its own")

    arguments = {"query": query, "key": key, "value": value, "is_causal": use_causal_mask}
    arguments["scale"] = getattr(self, "_inverse_sqrt_key_dim", None) or self._inverse_sqrt_head_dim
    if attention_mask is not None:
        # Its softmax keeps what is above 0.5, but a mask that joins the causal one is first cast to bool.
        mask = jnp.asarray(attention_mask)
        mask = mask.astype(bool) if use_causal_mask or mask.dtype == bool else mask > jnp.asarray(0.5, mask.dtype)
        arguments["mask"] = mask[:, None] if mask.ndim == 3 else mask
    if training and dropout.rate > 0:
        arguments.update(dropout_rate=dropout.rate, dropout_rng=dropout.seed_generator.next())
    return Translation(arguments, None, lambda output: (output, None))


_KERAS = "keras.src.layers.attention"
HOOKS = (
    Hook("jax.nn", "jax.nn", "dot_product_attention", _jax_nn),
    Hook("flax.linen", "flax.linen.attention", "dot_product_attention", _flax),
    Hook("flax.nnx", "flax.nnx.nn.attention", "dot_product_attention", _nnx),
    Hook("equinox", "equinox.nn._attention", "dot_product_attention", _equinox),
    Hook("keras", f"{_KERAS}.multi_head_attention", "MultiHeadAttention._compute_attention", _keras),
    Hook("keras", f"{_KERAS}.grouped_query_attention", "GroupedQueryAttention._compute_attention", _keras),
)
