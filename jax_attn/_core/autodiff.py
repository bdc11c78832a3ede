"""The primitive's rules of derivation, and what is worth keeping between its passes.

The forward pass's derivative is the tangent pass. Reverse mode transposes that one, and so arrives at the `custom_vjp`
rule and the backward pass. terms.py has the rules for all that lies beyond.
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
from jax.interpreters import ad

from jax_attn._backends.reference import zero_beyond
from jax_attn._core import primitives, terms
from jax_attn._core.terms import TANGENTS, Term
from jax_attn._mods.program.derivatives import after_derivative
from jax_attn._problem import rows
from jax_attn._problem.config import Config
from jax_attn._problem.meshes import by_propagation
from jax_attn._problem.operands import OUTPUT_PARTS, REMAINDER, RESULTS, Arrays, Types, widened
from jax_attn._problem.signature import Pass, Signature, forward, is_forward, is_tangent
from jax_attn._problem.storage import Storage
from jax_attn._problem.tangents import Tangents, primal_of, tangent_of

_SAVED = "jax_attn"
_save_only_attention = jax.checkpoint_policies.save_only_these_names(_SAVED)


def remat_policy(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps attention's output and row statistics, so its kernel is not run again.

    Use it as `jax.checkpoint(layer, policy=jax_attn.remat_policy)`, or join it with another policy by
    `jax.checkpoint_policies.save_from_both_policies`.
    """
    return _save_only_attention(primitive, *args, **params)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(run: Pass, config: Config, arrays: Arrays) -> Arrays:
    """It stands for the output and the log-sum-exp, of which only types are needed: the forward pass has run."""
    return {"output": arrays["output"], "log_sum_exp": arrays["row_max"]}


def _forward_rule(run: Pass, config: Config, primals: dict[str, CustomVJPPrimal]) -> tuple[Arrays, Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    # Residuals must be arrays, so the names travel as the keys of a dictionary with no leaves.
    wanted = {f"d_{name}": None for name, x in primals.items() if x.perturbed}
    return _attention.fun(run, config, arrays), (arrays, wanted)


def _backward_rule(run: Pass, config: Config, residuals: Any, cotangents: Any) -> tuple[dict[str, Array | None]]:
    arrays, wanted = residuals
    upstream = {f"d_{name}": x for name, x in cotangents.items() if not isinstance(x, SymbolicZero)}
    d_output = upstream["d_output"] if "d_output" in upstream else jnp.zeros_like(arrays["output"])
    gradients = run(config, arrays | upstream | {"d_output": d_output.astype(arrays["query"].dtype)}, tuple(wanted))
    return ({name: gradients.get(f"d_{name}") for name in arrays},)


_attention.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, signature: Signature) -> tuple[list[Array], list[Any]]:
    arrays = dict(zip(signature.inputs, primals, strict=True))
    moving = {name: x for name, x in zip(signature.inputs, tangents, strict=True) if not isinstance(x, ad.Zero)}
    if signature.config.find(Storage):
        raise NotImplementedError(
            "`paged_attention` and the modules' paged, quantised and stacked caches are for inference, and have no "
            "derivative. Train with `dot_product_attention`, or put `jax.lax.stop_gradient` around the inputs."
        )
    if is_forward(signature.outputs):
        results, found = _of_the_forward_pass(signature, arrays, moving)
    elif signature.config.precise_gradients and "row_sum" in moving:
        results, found = _recomputed_in_float32(signature, arrays, moving)
    elif is_tangent(signature.outputs) and "output" in arrays:
        results, found = _through_the_output(signature, arrays, moving)
    else:
        results = _run_of(signature)(signature.config, arrays, signature.outputs)
        term, moved = (_term_within_lengths(signature, arrays, each) for each in (arrays, moving))
        found = terms.tangent(term, moved, results)
    zeros = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
    return [results[name] for name in signature.outputs], [(zeros | found)[name] for name in signature.outputs]


def _of_the_forward_pass(signature: Signature, arrays: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    """Only `output` and `row_sum` have a derivative."""
    run, config = _run_of(signature), signature.config.for_differentiation()
    primals = forward(run, after_derivative(config, moving), arrays)
    results = {name: checkpoint_name(x, _SAVED) for name, x in primals.items()}
    kept = {name: x for name, x in results.items() if name in (*OUTPUT_PARTS, "row_max", "row_sum")}
    direction = {name: x for name, x in moving.items() if config.operand(name).has_gradient}
    found = Term(run, config, arrays | kept, (direction,)).evaluate(TANGENTS)
    if not found:
        return results, {}
    return results, {"output": found["t_output"], "row_sum": found["t_log_sum_exp"] * results["row_sum"]}


def _recomputed_in_float32(signature: Signature, arrays: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    """A precise derivative of a derivative, for 16-bit inputs.

    Part of it comes directly from the operands, and part through the forward pass's results. The two nearly cancel, and
    JAX would round each to 16 bits before adding them. So the forward pass is repeated here, and both are float32.
    """
    run, dtype = _run_of(signature), arrays["query"].dtype
    config = replace(
        signature.config.without_remainder(), precise_gradients=False, precision="highest", widened_from=dtype
    )
    first_moved = config.every(Tangents)[0].moving if config.directions else signature.outputs
    plain = after_derivative(config.without_tangents(), [name.removeprefix("d_") for name in first_moved])
    of_the_forward_pass = {REMAINDER.name, *(result.name for result in config.results)}
    results = run(signature.config, arrays, signature.outputs)

    def in_float32(varied: Arrays) -> Arrays:
        given = widened({name: x for name, x in (arrays | varied).items() if name not in of_the_forward_pass})
        again = forward(run, plain, {operand.name: given[operand.name] for operand in plain.operands})
        found = run(config, given | {name: again[name] for name, *_ in RESULTS}, signature.outputs)
        return {name: x.astype(results[name].dtype) for name, x in found.items()}

    tangents = {name: x for name, x in moving.items() if name not in of_the_forward_pass}
    return results, jax.jvp(in_float32, ({name: arrays[name] for name in tangents},), (tangents,))[1]


def _through_the_output(signature: Signature, arrays: Arrays, moving: Arrays) -> tuple[Arrays, Arrays]:
    def spelled_out(varied: Arrays) -> Arrays:
        given = arrays | varied
        sums = _run_of(signature)(signature.config, rows.apart_from_output(given), TANGENTS)
        found = rows.normalised_tangents(sums, given, signature.config.time_major)
        return found | {"t_output": _within_lengths(signature, arrays, found["t_output"])}  # For its cotangent's sake.

    return jax.jvp(spelled_out, ({name: arrays[name] for name in moving},), (moving,))


def _transpose(cotangents: Sequence[Any], *inputs: Any, signature: Signature) -> list[Array | None]:
    """It comes after any `vmap` has batched the primitive.

    JAX would batch a `custom_vjp` by giving each example its own gradient of what they share, and adding those later.
    """
    given = {name: x for name, x in zip(signature.outputs, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    arrays = dict(zip(signature.inputs, inputs, strict=True))
    types = {name: arrays.pop(name).aval for name in signature.inputs if ad.is_undefined_primal(arrays[name])}
    term, linear = (Term.of(_run_of(signature), signature.config, each) for each in (arrays, types))
    if not given:
        found = {}
    elif is_forward(signature.outputs):
        found = _through_the_value(term, types, given)
    elif is_tangent(signature.outputs) and "output" in arrays:
        gradients = _pulled_back(term, linear.directions[0], {name.removeprefix("t_"): x for name, x in given.items()})
        found = {tangent_of(name): x for name, x in gradients.items()}
    else:
        found = terms.transposed(term, linear, given)
    return [found.get(name) for name in signature.inputs]


def _through_the_value(term: Term, types: Types, cotangents: Arrays) -> Arrays:
    """For `jax.linear_transpose` of attention itself."""
    if types.keys() != {"value"} or cotangents.keys() != {"output"}:
        raise NotImplementedError("Only attention's output is linear, and only in `value`. Use `jax.vjp` for the rest.")
    point = term.point | {"value": ad.zeros_like_aval(types["value"])}
    results = term.run(term.config, point, tuple(result.name for result in RESULTS))
    return _pulled_back(replace(term, point=point | results), types, cotangents)


def _pulled_back(term: Term, types: Types, cotangents: Arrays) -> Arrays:
    """By the `custom_vjp` rule, from the cotangents of its results to those of the operands in `types`."""

    def attend(varied: Arrays) -> Arrays:
        results = _attention(term.run, term.config, term.point | varied)
        return {name: results[name] for name in cotangents}

    (gradients,) = jax.vjp(attend, terms.as_shared_as(term.point, types))[1](cotangents)
    return {name: terms.as_cotangent(x, types[name]) for name, x in gradients.items()}


def _run_of(signature: Signature) -> Pass:
    return primitives.wrapping(signature.composite) if signature.composite else primitives.run


def _term_within_lengths(signature: Signature, arrays: Arrays, own: Arrays) -> Term:
    cleared = {name: _within_lengths(signature, arrays, x) for name, x in own.items() if primal_of(name) == "d_output"}
    return Term.of(_run_of(signature), signature.config, own | cleared)


def _within_lengths(signature: Signature, arrays: Arrays, d_output: Array) -> Array:
    """With zeros beyond them, where a cotangent may hold anything."""
    if "query_lengths" not in arrays:
        return d_output
    lengths = (
        signature.composite.own_lengths(arrays["query_lengths"]) if signature.composite else arrays["query_lengths"]
    )
    spec = jax.typeof(d_output).sharding.spec
    return by_propagation(_zero_beyond, spec, d_output, lengths, static=(signature.config.time_major,))


def _zero_beyond(time_major: bool, x: Array, lengths: Array) -> Array:
    return jnp.moveaxis(zero_beyond(jnp.moveaxis(x, 0, -3), lengths), -3, 0) if time_major else zero_beyond(x, lengths)


ad.primitive_jvps[primitives.attention_p] = _jvp
ad.primitive_transposes[primitives.attention_p] = _transpose
