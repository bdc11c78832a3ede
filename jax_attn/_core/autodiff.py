"""The primitive's JVP and transpose rules, and what `jax.checkpoint` should keep between its passes.

The JVP of the forward pass is the tangent pass. Reverse mode transposes that, and so arrives at the `custom_vjp` rule,
which runs the backward pass. terms.py has the rules for higher derivatives.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_attn._core import primitive, ranking_derivatives, terms
from jax_attn._core.terms import Term
from jax_attn._mods.program.derivatives import config_for_primals
from jax_attn._problem import Arrays, Avals, Config, Operand, Runner, Signature, rows
from jax_attn._problem.derivatives import D_OUTPUT, T_LOG_SUM_EXP, T_OUTPUT, Tangents
from jax_attn._problem.masks import QUERY_LENGTHS
from jax_attn._problem.meshes import by_propagation
from jax_attn._problem.operands import LOG_SUM_EXP, OUTPUT, QUERY, REMAINDER, RESULTS, ROW_MAX, ROW_SUM, VALUE, upcast
from jax_attn._problem.passes import FORWARD, TANGENT, BackwardPass, FactorPass, ForwardPass, RankingPass, TangentPass
from jax_attn._problem.softmax import OutputRemainder
from jax_attn._problem.storage import Storage

_SAVED = "jax_attn"
_save_only_attention = jax.checkpoint_policies.save_only_these_names(_SAVED)
# Residuals may hold only arrays, so the operands to differentiate by are the keys of a dictionary with no leaves.
Residuals = tuple[Arrays, dict[Operand, None]]


def remat_policy(primitive: Primitive, *args: object, **params: object) -> bool:
    """A `jax.checkpoint` policy that saves attention's results, so that the backward pass does not recompute them.

    Do not call it. Pass it, as in `jax.checkpoint(layer, policy=jax_attn.remat_policy)`. It saves the output, the
    softmax statistics, and the extra array that `precise_gradients` needs; and the results of `top_keys`. To combine it
    with another policy, use `jax.checkpoint_policies.save_from_both_policies`.
    """
    return _save_only_attention(primitive, *args, **params)


def saved_by_policy(results: Arrays) -> Arrays:
    """Marks arrays as those that `remat_policy` saves."""
    return {result: checkpoint_name(x, _SAVED) for result, x in results.items()}


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, signature: Signature) -> tuple[list[Array], list[Any]]:
    config, pass_, run = signature.config, signature.pass_, primitive.wrapping(signature.composite)
    arrays = dict(zip(signature.inputs, primals, strict=True))
    nonzero = {each: x for each, x in zip(signature.inputs, tangents, strict=True) if not isinstance(x, ad.Zero)}
    if config.find(Storage):
        raise NotImplementedError(
            "`paged_attention` and paged, quantised, stacked and latent caches are for inference, and have "
            "no derivative. Train with `dot_product_attention`, or put `jax.lax.stop_gradient` around the inputs."
        )
    if isinstance(pass_, ForwardPass):
        results, out = _jvp_of_forward(run, config, arrays, nonzero)
    elif isinstance(pass_, RankingPass):
        results = saved_by_policy(run(config, pass_, arrays))
        out = ranking_derivatives.jvp_of_ranking(config, arrays, nonzero, results)
    elif isinstance(pass_, FactorPass):
        results, out = run(config, pass_, arrays), ranking_derivatives.jvp_of_factor_pass(config, arrays, nonzero)
    elif config.precise_gradients and ROW_SUM in nonzero:
        results, out = _jvp_in_float32(run, signature, arrays, nonzero)
    elif isinstance(pass_, TangentPass) and OUTPUT in arrays:
        results, out = _jvp_of_normalised_tangent(run, signature, arrays, nonzero)
    else:
        results = run(config, pass_, arrays)
        term, term_tangents = (_term_within_lengths(run, signature, arrays, each) for each in (arrays, nonzero))
        out = terms.jvp(term, pass_, term_tangents, results)
    zeros = {result: ad.Zero(jax.typeof(x).to_tangent_aval()) for result, x in results.items()}
    return [results[each] for each in signature.outputs], [(zeros | out)[each] for each in signature.outputs]


def _jvp_of_forward(run: Runner, config: Config, arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """Returns the forward pass's results and their tangents. Only `OUTPUT` and `ROW_SUM` have one."""
    config = config.for_differentiation()
    results = saved_by_policy(run(config_for_primals(config, tangents), FORWARD, arrays))
    saved = {result: x for result, x in results.items() if result in (*RESULTS, REMAINDER)}
    direction = {operand: x for operand, x in tangents.items() if operand.has_gradient}
    out = Term(run, config, arrays | saved, (direction,)).evaluate(TANGENT)
    return results, {OUTPUT: out[T_OUTPUT], ROW_SUM: out[T_LOG_SUM_EXP] * results[ROW_SUM]} if out else {}


def _jvp_in_float32(run: Runner, signature: Signature, arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """The precise JVP of a tangent or backward pass that has 16-bit inputs.

    Part of it comes directly from the operands, and part through the forward pass's results. The two nearly cancel, and
    JAX would round each to 16 bits before adding them. So the forward pass is repeated here, and both are float32.
    """
    config, pass_ = signature.config.without(OutputRemainder), signature.pass_
    config = replace(config, precise_gradients=False, precision="highest", upcast_from=arrays[QUERY].dtype)
    first_derivative = config.directions[0].primals if config.directions else signature.outputs
    forward_config = config_for_primals(config.without(Tangents), [operand.wrt for operand in first_derivative])
    forward_results = {REMAINDER, *config.results}
    results = run(signature.config, pass_, arrays)

    def in_float32(varied: Arrays) -> Arrays:
        wide = upcast({operand: x for operand, x in (arrays | varied).items() if operand not in forward_results})
        again = run(forward_config, FORWARD, {operand: wide[operand] for operand in forward_config.operands})
        found = run(config, pass_, wide | {result: again[result] for result in RESULTS})
        return {result: x.astype(results[result].dtype) for result, x in found.items()}

    tangents = {operand: x for operand, x in tangents.items() if operand not in forward_results}
    return results, jax.jvp(in_float32, ({operand: arrays[operand] for operand in tangents},), (tangents,))[1]


def _jvp_of_normalised_tangent(
    run: Runner, signature: Signature, arrays: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    """Splits a tangent pass that has the output into one that has not and plain JAX, and differentiates those."""

    def in_two_steps(varied: Arrays) -> Arrays:
        sums = run(signature.config, TANGENT, rows.drop_output(arrays | varied))
        found = rows.normalise_tangents(sums, arrays | varied, signature.config.layout)
        # These rows are 0 already, but the transpose of masking them keeps NaN out of their cotangent.
        return found | {T_OUTPUT: _zero_beyond_lengths(signature, arrays, found[T_OUTPUT])}

    return jax.jvp(in_two_steps, ({operand: arrays[operand] for operand in tangents},), (tangents,))


def _transpose(cotangents: Sequence[Any], *inputs: Any, signature: Signature) -> list[Array | None]:
    """JAX calls this after any `vmap` has batched the primitive, which is why the `custom_vjp` is entered from here.

    JAX would batch a `custom_vjp` by giving each example its own gradient of what they share, and adding those later.
    """
    nonzero = {each: x for each, x in zip(signature.outputs, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    arrays = dict(zip(signature.inputs, inputs, strict=True))
    avals = {each: arrays.pop(each).aval for each in signature.inputs if ad.is_undefined_primal(arrays[each])}
    if isinstance(signature.pass_, FactorPass):
        found = ranking_derivatives.transpose_of_factor_pass(signature.config, arrays, avals, nonzero)
        return [found.get(operand) for operand in signature.inputs]
    term = Term.create(primitive.wrapping(signature.composite), signature.config, arrays)
    linear_point, linear_directions = terms.split_directions(signature.config, avals)
    if not nonzero:
        found = {}
    elif isinstance(signature.pass_, ForwardPass):
        found = _transpose_of_forward(term, avals, nonzero)
    elif isinstance(signature.pass_, TangentPass) and OUTPUT in arrays:  # An ordinary first gradient.
        gradients = _pull_back(term, linear_directions[0], {result.primal: x for result, x in nonzero.items()})
        found = {operand.tangent(): x for operand, x in gradients.items()}
    else:
        found = terms.transpose(term, signature.pass_, linear_point, linear_directions, nonzero)
    return [found.get(operand) for operand in signature.inputs]


def _transpose_of_forward(term: Term, avals: Avals, cotangents: Arrays) -> Arrays:
    """For `jax.linear_transpose` of attention itself."""
    if avals.keys() != {VALUE} or cotangents.keys() != {OUTPUT}:
        raise NotImplementedError("Only attention's output is linear, and only in `value`. Use `jax.vjp` for the rest.")
    point = term.point | {VALUE: ad.zeros_like_aval(avals[VALUE])}
    results = term.run(term.config, FORWARD, point)
    return _pull_back(replace(term, point=point | {result: results[result] for result in RESULTS}), avals, cotangents)


def _pull_back(term: Term, avals: Avals, cotangents: Arrays) -> Arrays:
    """Runs the `custom_vjp` rule, from the cotangents of `OUTPUT` and `LOG_SUM_EXP` to those of `avals`."""

    def attention(varied: Arrays) -> Arrays:
        results = _attention(term.run, term.config, term.point | varied)
        return {result: results[result] for result in cotangents}

    (gradients,) = jax.vjp(attention, terms.broadcast_to_tangents(term.point, avals))[1](cotangents)
    return {operand: terms.as_cotangent(x, avals[operand]) for operand, x in gradients.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(run: Runner, config: Config, arrays: Arrays) -> Arrays:
    """The forward pass has already run. Only types matter here, so `ROW_MAX` can stand for the log-sum-exp."""
    return {OUTPUT: arrays[OUTPUT], LOG_SUM_EXP: arrays[ROW_MAX]}


def _vjp_forward(run: Runner, config: Config, primals: dict[Operand, CustomVJPPrimal]) -> tuple[Arrays, Residuals]:
    arrays = {operand: primal.value for operand, primal in primals.items()}
    wrt = dict.fromkeys(operand for operand, primal in primals.items() if primal.perturbed)
    return _attention.fun(run, config, arrays), (arrays, wrt)


def _vjp_backward(
    run: Runner, config: Config, residuals: Residuals, cotangents: dict[Operand, Array | SymbolicZero]
) -> tuple[dict[Operand, Array | None]]:
    arrays, wrt = residuals
    upstream = {result.gradient: x for result, x in cotangents.items() if not isinstance(x, SymbolicZero)}
    d_output = upstream[D_OUTPUT] if D_OUTPUT in upstream else jnp.zeros_like(arrays[OUTPUT])
    upstream[D_OUTPUT] = d_output.astype(arrays[QUERY].dtype)
    gradients = run(config, BackwardPass(tuple(wrt)), arrays | upstream)
    return ({operand: gradients.get(operand.gradient) for operand in arrays},)


def _term_within_lengths(run: Runner, signature: Signature, arrays: Arrays, values: Arrays) -> Term:
    """The term of `values`, which are `arrays` or their tangents. A cotangent may hold NaN beyond the query lengths."""
    zeroed = {each: _zero_beyond_lengths(signature, arrays, x) for each, x in values.items() if each.primal == D_OUTPUT}
    return Term.create(run, signature.config, values | zeroed)


def _zero_beyond_lengths(signature: Signature, arrays: Arrays, x: Array) -> Array:
    if QUERY_LENGTHS not in arrays:
        return x
    lengths = signature.composite.local_lengths(arrays[QUERY_LENGTHS]) if signature.composite else arrays[QUERY_LENGTHS]
    return by_propagation(signature.config.layout.zero_beyond, jax.typeof(x).sharding.spec, x, lengths)


_attention.defvjp(_vjp_forward, _vjp_backward, symbolic_zeros=True)
ad.primitive_jvps[primitive.attention_p] = _jvp
ad.primitive_transposes[primitive.attention_p] = _transpose
