"""What JAX's two cuDNN primitives compute, in plain JAX. Like cuDNN, it trusts its statistics and lets NaN through.

It replaces only their lowering, so the library's calls go through JAX's own functions and parameters.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as jaxs_cudnn
from jax._src.interpreters import mlir
from jax.experimental.compilation_cache import compilation_cache

from support.stand_in_driver import simulated_launches

MaskType = jaxs_cudnn.MaskType
F32 = jnp.float32


def _scores(query, key, bias, query_lengths, key_lengths, *, scale, mask_type, sliding_window_length, **_):
    key = key.repeat(query.shape[2] // key.shape[2], 2)
    scores = scale * jnp.einsum("btnd,bsnd->bnts", query.astype(F32), key.astype(F32), precision="highest")
    scores = scores + bias.astype(F32) if bias.size else scores
    i, j = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (2, 3))
    visible = (j <= i) | (mask_type not in (MaskType.CAUSAL, MaskType.PADDING_CAUSAL))
    if sliding_window_length:
        visible &= i - j < sliding_window_length
    if mask_type in (MaskType.PADDING, MaskType.PADDING_CAUSAL):
        visible &= j < key_lengths[:, None, None, None]
    return jnp.where(visible, scores, -jnp.inf)


def _mix(weights, value):
    value = value.astype(F32).repeat(weights.shape[1] // value.shape[2], 2)
    return jnp.einsum("bnts,bsnd->btnd", weights, value, precision="highest")


def forward(query, key, value, bias, query_lengths, key_lengths, *_, **parameters):
    scores = _scores(query, key, bias, query_lengths, key_lengths, **parameters)
    return _mix(jax.nn.softmax(scores), value).astype(query.dtype), jax.nn.logsumexp(scores, -1)


def backward(query, key, value, bias, query_lengths, key_lengths, *more, variadic_args, **parameters):
    log_sum_exp, output, d_output = more[4:7]
    assert output.dtype == d_output.dtype == query.dtype
    delta = (d_output.astype(F32) * output.astype(F32)).sum(-1).swapaxes(1, 2)

    def unnormalised(query, key, value, bias):
        weights = jnp.exp(_scores(query, key, bias, query_lengths, key_lengths, **parameters) - log_sum_exp[..., None])
        return _mix(weights, value), weights.sum(-1)

    return jax.vjp(unnormalised, query, key, value, bias)[1]((d_output.astype(F32), -delta))[: 3 + variadic_args[1]]


def _in_either_layout(name, batch_major_pass):
    """In BNTH, the inputs, the output and their gradients are heads-first. The statistics and bias do not change."""
    inputs, results = ((0, 1, 2), 1) if name == "forward" else ((0, 1, 2, 11, 12), 3)

    def run(*arrays, layout, **parameters):
        if layout == jaxs_cudnn.AttentionLayout.BTNH.value:
            return batch_major_pass(*arrays, **parameters)
        found = batch_major_pass(
            *(x.swapaxes(1, 2) if at in inputs else x for at, x in enumerate(arrays)), **parameters
        )
        return [x.swapaxes(1, 2) if at < results else x for at, x in enumerate(found)]

    return run


@dataclasses.dataclass
class StandIn:
    """A test may replace either pass. `lowered` has the name and the query's shape of each that was lowered."""

    forward: Callable = forward
    backward: Callable = backward
    version: int = 92300
    lowered: list = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def _without_the_persistent_cache():
    """On Auto axes a pass is lowered while XLA compiles, so a cached program would bypass this test's stand-in."""
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX reads the setting only once.
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


@contextlib.contextmanager
def installed():
    """On CPU devices, where `simulated_launches` runs CUDA's launches, and on the stand-in GPU."""
    stand_in = StandIn()
    simulated_launches.install()  # Its lowering must outlast the tables that are restored below.

    def rule_for(name):
        def rule(context, *values, **parameters):
            stand_in.lowered.append((name, context.avals_in[0].shape))
            return mlir.lower_fun(_in_either_layout(name, getattr(stand_in, name)))(context, *values, **parameters)

        return rule

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(jaxs_cudnn, "check_cudnn_version", lambda: stand_in.version))
        stack.enter_context(_without_the_persistent_cache())
        for platform in ("cpu", "cuda"):
            stack.enter_context(mock.patch.dict(mlir._platform_specific_lowerings[platform]))
            mlir.register_lowering(jaxs_cudnn._dot_product_attention_fwd_p, rule_for("forward"), platform)
            mlir.register_lowering(jaxs_cudnn._dot_product_attention_bwd_p, rule_for("backward"), platform)
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        yield stand_in
