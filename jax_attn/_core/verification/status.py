"""What verification has found of a call's kernels so far, for `explain`. It compiles nothing and runs nothing."""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax

from jax_attn._backends.cuda import nvrtc, verdicts
from jax_attn._core import device_pass
from jax_attn._core.fallback import Veto
from jax_attn._core.tuned import KernelChoice
from jax_attn._core.verification import first_use
from jax_attn._problem import Operand, Pass, Problem, Shaped
from jax_attn._problem.derivatives import D_OUTPUT
from jax_attn._problem.kernel_use import KernelUse
from jax_attn._problem.operands import OUTPUT, RESULTS
from jax_attn._problem.passes import BackwardPass

_NOT_YET = "will be checked on this GPU at its first use"


class PassStatus(NamedTuple):
    kernel: KernelChoice | None  # The kernel that runs, after any vetoes; None if the call would raise.
    lines: list[str]  # For `explain` to print.
    vetoes: dict[str, str]  # The reason for each, by implementation.


def pass_status(call: Problem, pass_: Pass, kernel: KernelChoice) -> PassStatus:
    """`kernel` is the choice before verification. Precise gradients have a forward kernel whose veto counts too."""
    plain = _status_of_one_pass(call, pass_, kernel)
    if isinstance(pass_, BackwardPass) or not call.config.precise_gradients or plain.kernel is None:
        return plain
    precise = _status_of_one_pass(replace(call, config=call.config.for_differentiation()), pass_, plain.kernel)
    return PassStatus(precise.kernel, plain.lines + precise.lines, plain.vetoes | precise.vetoes)


def _status_of_one_pass(call: Problem, pass_: Pass, kernel: KernelChoice) -> PassStatus:
    if kernel.backend.platform != "cuda":
        return PassStatus(kernel, [], {})
    if reason := first_use.why_unchecked(call.target):
        return PassStatus(kernel, [f"verification: kernels are not checked, since {reason}"], {})
    if call.config.implementation == "cudnn":
        return PassStatus(kernel, ["verification: cuDNN is not checked where a call names it"], {})
    gpu, lines = verdicts.gpu_to_verify_on(call.target.capability), []
    config, shapes = call.config, dict[Operand, Shaped](call.shapes)
    if isinstance(pass_, BackwardPass):  # The one with every gradient.
        from_rows = config.gradients_from_rows(call.shapes)
        pass_ = BackwardPass(tuple(each for each in config.operands if each.has_gradient and each not in from_rows))
        shapes |= {
            x: jax.ShapeDtypeStruct(config.full_shape(x, shapes), config.result_dtype(x, call.dtype)) for x in RESULTS
        }
        shapes[D_OUTPUT] = jax.ShapeDtypeStruct(shapes[OUTPUT].shape, call.dtype)

    def look_up(use: KernelUse) -> None:
        verdict = first_use.known_verdict(gpu, use.digest)
        lines.append(f"verification: {verdict or f'{use.name} {_NOT_YET}'}")
        if verdict and verdict.is_veto:
            raise Veto(verdict, "")

    def trace(each: KernelChoice) -> bool:
        try:
            with nvrtc.only_from_the_cache():  # A kernel that was never compiled has no verdict.
                jax.eval_shape(functools.partial(device_pass.run_on, each, replace(call, gate=look_up), pass_), shapes)
        except nvrtc.NotCompiled as missing:
            lines.append(f"verification: {missing} {_NOT_YET}")
        return True

    admission = device_pass.run_with_fallback(kernel, call, pass_, trace)
    if admission.kernel is None:
        lines.append(f"so the {pass_.name} pass would raise an error, since it may not fall back")
    return PassStatus(admission.kernel, lines, {name: str(veto) for name, veto in admission.vetoes.items()})
