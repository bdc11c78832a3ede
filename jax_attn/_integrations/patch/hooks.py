"""Each library's attention function, and the translation of its arguments to those of `dot_product_attention`.

A translator takes, by name, the arguments that are not at their defaults. It raises if no kernel can serve the call,
and returns None to run the original function, which then calls another hooked function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jax_attn._api import checks
from jax_attn._integrations.patch.masked_rows import Arguments, LibraryScores
from jax_attn._nn.attention_fn import promote

_JAX_NN_SCORES = LibraryScores(np.dtype(np.float32), -0.7 * float(np.finfo(np.float32).max))


class Translation(NamedTuple):
    arguments: Arguments
    scores: LibraryScores | None  # None if the library, too, gives zeros to a query that sees no key.
    convert_result: Callable[..., object] = lambda result: result  # Gives what the original would have returned.
    precision: PrecisionLike = None


class Hook(NamedTuple):
    library: str
    module: str
    function: str
    translate: Callable[..., Translation | None]


def _boolean_mask(mask: object) -> Array | None:
    """The libraries keep a key wherever the mask is nonzero."""
    return None if mask is None else checks.array("mask", mask).astype(bool)


def _float_bias(bias: object, dtype: np.dtype) -> Array | None:
    """The libraries add a boolean or integer bias as numbers."""
    if bias is None:
        return None
    bias = checks.array("bias", bias)
    return bias if jnp.issubdtype(bias.dtype, jnp.inexact) else bias.astype(dtype)


def _flax_scores(query: Array, bias: Array | None = None) -> LibraryScores:
    """Flax and Equinox compute scores in the query's dtype, and hide a key with that dtype's lowest value."""
    dtype = query.dtype if bias is None else checks.common_dtype(query, bias)
    return LibraryScores(dtype, float(jnp.finfo(query.dtype).min))


def _translate_jax_nn(implementation: str | None = None, **arguments: Any) -> Translation:
    """Keras names an implementation in every call, so naming one does not opt out of the patch."""
    if implementation not in (None, "xla", "cudnn"):
        raise NotImplementedError(f"`implementation={implementation!r}` is unknown here")
    if any(isinstance(side, Array) for side in jax.tree.leaves(arguments.get("local_window_size"))):
        raise NotImplementedError("`local_window_size` is an array, where a negative side would mean no limit here")

    def convert_result(result: Array | tuple[Array, Array]) -> object:
        if not isinstance(result, tuple):
            return result
        output, log_sum_exp = result
        return output, jax.lax.stop_gradient(log_sum_exp).astype(output.dtype)

    bias = _float_bias(arguments.get("bias"), _JAX_NN_SCORES.dtype)
    return Translation(arguments | {"bias": bias}, _JAX_NN_SCORES, convert_result)


def _translate_flax(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: object = None,
    force_fp32_for_softmax: bool = False,
    promote_dtype: Callable[..., tuple[Array, ...]] | None = None,
    is_causal: bool = False,
    **unknown: object,
) -> Translation:
    if refused := [name for name, x in ({"sow_weights": module} | unknown).items() if x is not None]:
        raise NotImplementedError(f"a fused kernel cannot apply `{refused[0]}`")
    query, key, value = (
        promote_dtype((query, key, value), dtype=dtype) if promote_dtype else promote(query, key, value, dtype=dtype)
    )
    bias = _float_bias(bias, query.dtype)
    arguments: Arguments = {"query": query, "key": key, "value": value, "bias": bias, "mask": _boolean_mask(mask)}
    if not deterministic and dropout_rate > 0:
        arguments.update(dropout_rate=dropout_rate, dropout_rng=dropout_rng, broadcast_dropout=broadcast_dropout)

    def convert_result(output: Array) -> Array:
        return output.astype(np.float32) if force_fp32_for_softmax and output.dtype.itemsize < 4 else output

    return Translation(arguments | {"is_causal": is_causal}, _flax_scores(query, bias), convert_result, precision)


def _translate_nnx(**arguments: Any) -> Translation:
    """With a dropout rate of 0, NNX calls `jax.nn` and ignores `precision`."""
    translation = _translate_flax(**arguments)
    return translation if arguments.get("dropout_rate") else translation._replace(scores=_JAX_NN_SCORES, precision=None)


def _translate_equinox(
    query: Array,
    key_: Array,
    value: Array,
    mask: Array | None = None,
    dropout: Any = None,
    key: Array | None = None,
    inference: bool | None = None,
) -> Translation:
    """Equinox calls its function on one head at a time, under `vmap`."""
    inputs = (x[:, None] for x in promote(query, key_, value, dtype=None))
    arguments: Arguments = dict(zip(("query", "key", "value"), inputs, strict=True), mask=_boolean_mask(mask))
    if dropout is not None and type(dropout).__module__ != "equinox.nn._dropout":
        raise NotImplementedError(f"a fused kernel cannot call a {type(dropout).__name__} for dropout")
    if dropout is not None and not (dropout.inference if inference is None else inference):
        arguments.update(dropout_rate=dropout.p, dropout_rng=key)
    return Translation(arguments, _flax_scores(arguments["query"]), lambda output: output[:, 0])


def _translate_keras(
    self: Any,
    query: object,
    key: Array,
    value: Array,
    attention_mask: Array | None = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Translation | None:
    """Keras's layers call `jax.nn` unless they have dropout, return their scores or attend over several axes."""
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
        # Keras keeps entries above 0.5, but first casts the mask to bool if it combines it with a causal one.
        mask = jnp.asarray(attention_mask)
        mask = mask.astype(bool) if use_causal_mask or mask.dtype == bool else mask > jnp.asarray(0.5, mask.dtype)
        arguments["mask"] = mask[:, None] if mask.ndim == 3 else mask
    if training and dropout.rate > 0:
        arguments.update(dropout_rate=dropout.rate, dropout_rng=dropout.seed_generator.next())
    return Translation(arguments, None, lambda output: (output, None))


_KERAS = "keras.src.layers.attention"
HOOKS = (
    Hook("jax.nn", "jax.nn", "dot_product_attention", _translate_jax_nn),
    Hook("flax.linen", "flax.linen.attention", "dot_product_attention", _translate_flax),
    Hook("flax.nnx", "flax.nnx.nn.attention", "dot_product_attention", _translate_nnx),
    Hook("equinox", "equinox.nn._attention", "dot_product_attention", _translate_equinox),
    Hook("keras", f"{_KERAS}.multi_head_attention", "MultiHeadAttention._compute_attention", _translate_keras),
    Hook("keras", f"{_KERAS}.grouped_query_attention", "GroupedQueryAttention._compute_attention", _translate_keras),
)
