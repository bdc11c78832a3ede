"""Computes an `Attention` with the kernels."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_attn._integrations import kernels
from jax_attn._integrations.fuse import low_rows, options
from jax_attn._integrations.fuse.attention import Attention
from jax_attn._integrations.fuse.evaluation import Evaluator, Operands, Slots, read_array, slots_of
from jax_attn._integrations.fuse.expressions import Node
from jax_attn._integrations.fuse.indices import FEATURE, VALUE_FEATURE, Digits, NotFusable, extent
from jax_attn._integrations.fuse.low_rows import RowResults
from jax_attn._integrations.fuse.options import Keywords
from jax_attn._nn.attention_fn import matmul_precision
from jax_attn._problem import meshes
from jax_attn._problem.operands import accumulation_dtype


@jax.tree_util.register_static
@dataclass(frozen=True)
class CallSummary:
    """What a replacement runs."""

    implementation: str
    options: tuple[str, ...]


def needed_slots(attention: Attention) -> list[int]:
    dropout = attention.softmax.dropout
    key = [dropout.uniform.inputs[1]] if dropout else []
    return slots_of(attention.query, attention.key, attention.source.value, *key, *attention.expressions)


@functools.partial(jax.jit, static_argnums=0)
def fused_attention(attention: Attention, slots: Slots) -> tuple[Array, CallSummary]:
    """Returns the result of the second product. Raises `NotFusable` if no kernel can compute it."""
    axes, source, slots = attention.axes, attention.source, meshes.varying_alike(slots)

    def features(node: Node, coordinate: int) -> Digits:
        return tuple(sorted((x for x in axes.atoms.of(node.digits) if x.coordinate == coordinate), reverse=True))

    def read(node: Node, target: list[Digits], may_be_shared: int) -> Array:
        """The first `may_be_shared` axes keep size 1 if the array lacks them. The kernels broadcast those."""
        x = read_array(node, slots, axes, target).astype(attention.dtype)
        return jnp.broadcast_to(x, (*x.shape[:may_be_shared], *map(extent, target[may_be_shared:])))

    feature = tuple(sorted({*features(attention.query, FEATURE), *features(attention.key, FEATURE)}, reverse=True))
    value_feature = tuple(x for x in axes.atoms.of(sum(source.output_axes, ())) if x.coordinate == VALUE_FEATURE)
    query_axes, output_axes = (axes.of_input(axes.query, axes.heads, each) for each in (feature, value_feature))
    shareable = len(axes.mapped) + (axes.layout.batch_axis == 0)
    inputs = {
        "query": _constrained(attention, read(attention.query, query_axes, 0), query_axes),
        "key": read(attention.key, axes.of_input(axes.key, axes.kv_heads, feature), shareable),
        "value": read(source.value, axes.of_input(axes.key, axes.kv_heads, value_feature), shareable),
    }
    if dropout := attention.softmax.dropout:
        inputs["dropout_rng"] = read_array(dropout.uniform.inputs[1], slots, axes, axes.of_scores[:-4])

    run = functools.partial(_one_call, attention, slots)
    try:
        with matmul_precision(_precision(attention)):
            output, summary = _map(run, len(axes.mapped), inputs, Operands.read(attention.expressions, slots, axes))
    except (NotImplementedError, ValueError) as refusal:
        raise NotFusable(str(refusal)) from None
    output = axes.atoms.arrange(_constrained(attention, output, output_axes), output_axes, source.output_axes)
    return output.astype(source.output_dtype), summary


def _precision(attention: Attention) -> jax.lax.PrecisionLike:
    """The higher of the two products' precisions."""
    given = [x for x in (attention.product.detail, attention.source.precision) if x is not None]
    if all(isinstance(x, tuple) for x in given):
        return sum(given, ()) or None  # type: ignore[return-value]
    if len(set(given)) > 1:
        raise NotImplementedError("the two products ask for different algorithms")
    return given[0]


def _constrained(attention: Attention, x: Array, target: list[Digits]) -> Array:
    """Shards the queries or the output as the program asks for the scores or the weights to be."""
    for sharding, source in attention.source.constraints:
        starts = {(axis[0].coordinate, axis[0].stride * axis[0].size): at for at, axis in enumerate(target) if axis}
        spec = [PartitionSpec.UNCONSTRAINED] * x.ndim
        for axis, names in zip(source, sharding.spec, strict=False):
            at = starts.get((axis[0].coordinate, axis[0].stride * axis[0].size)) if axis else None
            if at is not None and not sharding.mesh.explicit_axes:
                spec[at] = names
        if any(names is not PartitionSpec.UNCONSTRAINED for names in spec):
            x = jax.lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec(*spec)))
    return x


def _map(function: Callable, count: int, *arguments: object) -> tuple[Array, CallSummary]:
    """Runs `function` under `vmap` over `count` leading axes. An array that has size 1 there is not mapped."""
    if not count:
        return function(*arguments)
    leaves, tree = jax.tree.flatten(arguments)

    def inner(*arrays: Array) -> tuple[Array, CallSummary]:
        return _map(function, count - 1, *jax.tree.unflatten(tree, arrays))

    in_axes = tuple(0 if len(x) > 1 else None for x in leaves)
    return jax.vmap(inner, in_axes)(*(x if len(x) > 1 else x[0] for x in leaves))


def _one_call(attention: Attention, slots: Slots, inputs: Keywords, operands: Operands) -> tuple[Array, CallSummary]:
    axes, weights, common = attention.axes, attention.softmax, inputs | attention.axes.layout.keywords
    if weights.dropout:
        pattern = set(axes.atoms.of(weights.dropout.uniform.digits))
        common |= {"dropout_rate": weights.dropout.rate, "broadcast_dropout": not pattern >= {*axes.batch, *axes.heads}}

    def attend(evaluator: Evaluator) -> tuple[Array, CallSummary]:
        arguments = options.score_options(options.unmasked_scores(attention.masked, evaluator), evaluator)
        arguments |= options.mask_options(attention.masked.conditions, evaluator)
        implementation = kernels.kernel_for(common | arguments)
        rows = low_rows.restore(attention, evaluator, common, low_rows.run(common | arguments))
        names = [name for name in arguments if name != "scale"]
        names += ["sinks"] * bool(weights.sinks) + ["dropout_rate"] * bool(weights.dropout)
        return _after_softmax(attention, evaluator, rows), CallSummary(implementation, tuple(names))

    try:
        return attend(Evaluator(operands, slots))
    except NotImplementedError:  # A mod may use an operation that kernels lack.
        return attend(Evaluator(operands, slots, builds_arrays=True))


def _after_softmax(attention: Attention, evaluator: Evaluator, rows: RowResults) -> Array:
    """Applies sinks, and whatever else is the same for all of a row's weights, to the output."""
    weights, layout, wide = attention.softmax, attention.axes.layout, accumulation_dtype(attention.dtype)

    def per_row(node: Node) -> Array:
        return evaluator.array(node)[..., 0]

    factors = [per_row(x).astype(wide) for x in weights.factors if x.number is None]
    factors += [1 / per_row(x).astype(wide) for x in weights.divisors if x.number is None]
    # The kernels divide by the share of the weights that dropout keeps, as the model usually does.
    constant = np.float64(1 - weights.dropout.rate if weights.dropout else 1)
    with np.errstate(all="ignore"):
        constant *= math.prod(np.float64(x.number) for x in weights.factors if x.number is not None)
        constant /= math.prod(np.float64(x.number) for x in weights.divisors if x.number is not None)
    coarsest = max(jnp.finfo(x.dtype).eps for x in (*weights.factors, *weights.divisors, attention.query) if x.is_float)
    if not abs(constant - 1) <= (float(coarsest) if weights.dropout else 0):
        factors.append(jnp.full((1, 1, 1), constant, wide))

    log_sum = rows.log_sum_exp
    if weights.sinks:
        sink = functools.reduce(jnp.logaddexp, (per_row(x).astype(wide) for x in weights.sinks))
        factors.append(jax.nn.sigmoid(log_sum - sink))
    elif attention.may_have_empty_rows and not weights.clears_nan and low_rows.may_give_nan(attention):
        factors.append(
            jnp.where((log_sum == -jnp.inf) if weights.is_shifted else (jnp.exp(log_sum) == 0), jnp.nan, 1).astype(wide)
        )

    output = rows.output
    if factors:
        output = output.astype(wide) * layout.broadcast_rows(functools.reduce(jnp.multiply, factors))
    for gate in weights.gates:
        output = jnp.where(layout.broadcast_rows(per_row(gate)), output, 0)
    return output
