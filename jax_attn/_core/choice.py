"""Which implementation serves a problem, and why the others do not."""

import functools
import warnings
from typing import NamedTuple, Protocol

import jax

from jax_attn._api.defaults import capability_of
from jax_attn._backends import cpu, xla
from jax_attn._backends.cuda import sm80, sm90
from jax_attn._problem.problem import Config, Forward, Gradients, Operands, Problem, Target, Upstream


class Implementation(Protocol):
    """A module with these four functions. Its operands have exactly one batch axis, and no empty axis."""

    def refusals(self, problem: Problem) -> list[str]:
        """Every reason for which it cannot serve the problem, forward and backward."""

    def describe(self, problem: Problem) -> list[str]:
        """How it would, in a few lines for people."""

    def forward(self, problem: Problem, operands: Operands) -> Forward: ...

    def backward(self, problem: Problem, operands: Operands, upstream: Upstream, bias_gradient: bool) -> Gradients: ...


# Fastest first. A name's first word is the platform that it needs.
IMPLEMENTATIONS: dict[str, Implementation] = {"cuda_sm90": sm90, "cuda_sm80": sm80, "cpu": cpu, "xla": xla}


class Choice(NamedTuple):
    name: str | None  # None when what was asked for cannot serve.
    refused: dict[str, str]  # The reasons of each candidate that was tried before it.


def target_of(platform: str, config: Config) -> Target:
    if platform != "cuda":
        return Target(platform)
    if config.arch is not None:
        return Target(platform, capability_of(config.arch))
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError as error:
        raise RuntimeError(
            "Attention is being compiled for CUDA, but JAX finds no GPU to take the architecture from. "
            "Name one: `with jax_attn.use_implementation(None, arch='sm_90'): ...`."
        ) from error
    return Target(platform, int(device.compute_capability.replace(".", "")), device.core_count)


def refusal(name: str, problem: Problem) -> str:
    """Why `name` cannot serve; empty when it can."""
    if not _runs_on(name, problem.target):
        return f"it needs a {name.split('_')[0].upper()} device, and the call is compiled for {problem.target}"
    return "; ".join(IMPLEMENTATIONS[name].refusals(problem))


def _runs_on(name: str, target: Target) -> bool:
    return name.split("_")[0] in ("xla", target.platform)


def consider(problem: Problem) -> Choice:
    refused: dict[str, str] = {}
    for name in IMPLEMENTATIONS:
        if problem.config.implementation in (None, name, name.split("_")[0]):
            if not (reason := refusal(name, problem)):
                return Choice(name, refused)
            refused[name] = reason
    return Choice(None, refused)


def choose(problem: Problem) -> Implementation:
    """Raises if a named implementation cannot serve, and warns if the automatic choice is not fused."""
    name, refused = consider(problem)
    if name is None:
        raise unserved(problem.config, refused)
    if name == "xla" and problem.config.implementation is None:
        local = {name: reason for name, reason in refused.items() if _runs_on(name, problem.target)}
        _warn_once(_listed(local) or f"\n  there are kernels for CUDA and CPU, not for {problem.target}")
    return IMPLEMENTATIONS[name]


def unserved(config: Config, refused: dict[str, str]) -> NotImplementedError:
    return NotImplementedError(
        f"`implementation={config.implementation!r}` cannot serve this call:{_listed(refused)}\n"
        "Pass `implementation=None` to get the fastest one that can."
    )


def _listed(refused: dict[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in refused.items())


@functools.cache
def _warn_once(reasons: str) -> None:
    warnings.warn(
        f"jax_attn falls back to `xla`, which is slower and needs quadratic memory:{reasons}\n"
        "Pass `implementation='xla'` to accept that without this warning.",
        stacklevel=1,
    )
