"""Finds and compiles the CUDA kernels of a call, on a machine that need not have a GPU."""

import jax

from jax_attn._api import arguments
from jax_attn._api.defaults import capability_of
from jax_attn._backends.cuda.plan import Launch, find_launches
from jax_attn._core import passes
from jax_attn._problem.problem import DIFFERENTIABLE, Target
from jax_attn._tools.cli.calls import Call


def family_of(arch: str) -> str:
    """The kernel family that is compiled for exactly this architecture."""
    return "cuda_sm90" if arch == "sm_90a" else "cuda_sm80"


def launches_of(call: Call, arch: str, implementation: str | None = None) -> list[Launch]:
    """Every launch of the forward and the backward pass, in order, each with its compiled `kernel`.

    For example `launches_of(Call(head_dim=192, value_head_dim=128, options=("causal",)), "sm_86")`.
    The implementation is by default `family_of(arch)`; NotImplementedError says why it cannot serve.
    """
    target = Target("cuda", capability_of(arch))

    def both_passes() -> passes.Arrays:
        config, operands, _ = arguments.prepare(**call.arguments(), implementation=implementation or family_of(arch))
        arrays = {name: x for name, x in operands._asdict().items() if x is not None}
        wanted = tuple(f"d_{name}" for name in DIFFERENTIABLE if name in arrays)
        results = passes.forward(config, target, arrays)
        return passes.backward(config, target, arrays | results | {"d_output": results["output"]}, wanted)

    return find_launches(jax.make_jaxpr(both_passes)())
