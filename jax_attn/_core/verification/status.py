"""What verification has found of a call's kernels so far, for `explain`. It compiles nothing and runs nothing."""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax

from jax_attn._backends.cuda import nvrtc, verdicts
from jax_attn._core import passes
from jax_attn._core.fallback import Veto
from jax_attn._core.tuned import Way
from jax_attn._core.verification import first_use
from jax_attn._problem.kernel_use import KernelUse
from jax_attn._problem.operands import RESULTS
from jax_attn._problem.problem import Problem
from jax_attn._problem.tuning import Direction

_NOT_YET = "will be checked on this GPU at its first use"


class PassStatus(NamedTuple):
    way: Way | None  # What serves after any vetoes; None if the call would raise.
    lines: list[str]
    vetoes: dict[str, str]  # By implementation.


def status_of(call: Problem, direction: Direction, way: Way) -> PassStatus:
    """`way` is the choice before verification. Precise gradients have a forward kernel whose veto counts too."""
    plain = _status_of_one_pass(call, direction, way)
    if direction == "backward" or not call.config.precise_gradients or plain.way is None:
        return plain
    precise = _status_of_one_pass(replace(call, config=call.config.for_differentiation()), direction, plain.way)
    return PassStatus(precise.way, plain.lines + precise.lines, plain.vetoes | precise.vetoes)


def _status_of_one_pass(call: Problem, direction: Direction, way: Way) -> PassStatus:
    if way.backend.platform != "cuda":
        return PassStatus(way, [], {})
    if reason := first_use.why_unchecked(call.target):
        return PassStatus(way, [f"verification: kernels are not checked, since {reason}"], {})
    if call.config.implementation == "cudnn":
        return PassStatus(way, ["verification: cuDNN is not checked where a call names it"], {})
    gpu, lines = verdicts.gpu_to_verify_on(call.target.capability), []
    types, outputs = _types_of(call, direction)

    def look_up(use: KernelUse) -> None:
        verdict = first_use.known_verdict(gpu, use.digest)
        lines.append(f"verification: {verdict or f'{use.name} {_NOT_YET}'}")
        if verdict and verdict.is_veto:
            raise Veto(verdict, "")

    def trace(each: Way) -> bool:
        try:
            with nvrtc.only_from_the_cache():  # A kernel that was never compiled has no verdict.
                jax.eval_shape(functools.partial(passes.run_by, each, replace(call, gate=look_up), outputs), types)
        except nvrtc.NotCompiled as missing:
            lines.append(f"verification: {missing} {_NOT_YET}")
        return True

    served = passes.first_admitted(way, call, outputs, trace)
    if served.way is None:
        lines.append(f"so the {direction} pass would raise an error, since it may not fall back")
    return PassStatus(served.way, lines, {name: str(veto) for name, veto in served.vetoes.items()})


def _types_of(call: Problem, direction: Direction) -> tuple[dict[str, jax.ShapeDtypeStruct], tuple[str, ...]]:
    """The inputs and the outputs of the forward pass, or of a backward pass with every gradient."""
    config = call.config
    if direction == "forward":
        return call.shapes, tuple(result.name for result in config.results)
    results = {
        name: jax.ShapeDtypeStruct(config.full_shape(name, call.shapes), config.result_dtype(name, call.dtype))
        for name, *_ in RESULTS
    }
    gradients = [f"d_{operand.name}" for operand in config.operands if operand.has_gradient]
    outputs = tuple(name for name in gradients if name not in config.gradients_from_rows(call.shapes))
    return call.shapes | results | {"d_output": results["output"].update(dtype=call.dtype)}, outputs
