"""Finds and compiles the CUDA kernels of a call, on a machine that need not have a GPU."""

import jax

from jax_attn._backends.cuda.gpus import capability_of
from jax_attn._backends.cuda.plan import Launch, find_launches
from jax_attn._core import device_pass
from jax_attn._core.terms import Term
from jax_attn._nn.attention_fn import matmul_precision
from jax_attn._problem import Arrays, Problem, Target
from jax_attn._problem.derivatives import D_OUTPUT
from jax_attn._problem.operands import OUTPUT
from jax_attn._problem.passes import FORWARD, TANGENT, BackwardPass
from jax_attn._tools.cli.calls import SampleCall, SparseCall


def problem_of(call: SampleCall, arch: str) -> Problem:
    problems = []

    def trace() -> None:
        config, arrays, _ = call.prepare()
        problems.append(Problem.create(config, Target("cuda", capability_of(arch)), arrays))

    with matmul_precision(call.precision):
        jax.eval_shape(trace)
    return problems[0]


def launches_of(
    call: SampleCall, arch: str, implementation: str | None = None, forward_mode: bool = False
) -> list[Launch]:
    """Every launch of the forward pass, and of the backward or the tangent pass. Each has its compiled `kernel`.

    For example `launches_of(SampleCall(head_dim=192, value_head_dim=128, options=("causal",)), "sm_86")`.
    `implementation` defaults to the kernel family for exactly `arch`. NotImplementedError says why it cannot serve.
    """
    implementation = implementation or (
        "cuda_sm90" if arch == "sm_90a" and not isinstance(call, SparseCall) else "cuda_sm80"
    )
    run = device_pass.runner_for(Target("cuda", capability_of(arch)))

    def both_passes() -> Arrays:
        config, arrays, _ = call.prepare(implementation=implementation)
        config = config.for_differentiation()
        varied = {operand: arrays[operand] for operand in config.operands if operand.has_gradient}
        results = run(config, FORWARD, arrays)
        arrays |= results
        if forward_mode:
            return Term(run, config, arrays, (varied,)).evaluate(TANGENT)
        return results | run(config, BackwardPass(tuple(varied)), arrays | {D_OUTPUT: results[OUTPUT]})

    with matmul_precision(call.precision):
        return find_launches(jax.make_jaxpr(both_passes)())
