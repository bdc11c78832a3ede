"""The candidate kernels for a pass, and the one that the tuning file chooses among them."""

from dataclasses import replace
from typing import NamedTuple

import jax

from jax_attn._backends.backend import Backend
from jax_attn._core import choice
from jax_attn._core.shared_keys import Packing
from jax_attn._problem import Config, Pass, Problem, Settings
from jax_attn._problem.passes import FORWARD, ForwardPass
from jax_attn._problem.tuning import Candidate


class KernelChoice(NamedTuple):
    """The implementation that runs a pass on one device, with its settings."""

    backend: Backend
    settings: Settings = Settings()
    is_tuned: bool = False
    warning: str | None = None


def config_for(config: Config, pass_: Pass) -> Config:
    """Drops the options that this pass's kernels have no use for."""
    return config if isinstance(pass_, ForwardPass) else config.for_derivative_kernels()


def backend_problem(call: Problem, pass_: Pass) -> Problem:
    """The problem as a backend gets it: with the options of this pass, and with shared keys packed."""
    shapes = call.shapes
    if (packing := Packing.create(call.config, shapes, pass_)).labels:
        shapes = jax.eval_shape(packing.pack, shapes)
    problem = Problem.create(config_for(call.config, pass_), call.target, shapes)
    return replace(problem, has_lse_cotangent=call.has_lse_cotangent)


def backends_for(call: Problem) -> dict[str, Backend]:
    """The fused backends that the call's `implementation` allows on its platform."""
    allowed = choice.backends_named(call.config.implementation)
    return {backend.name: backend for backend in allowed if backend.platform == call.target.platform}


def candidates(call: Problem, pass_: Pass) -> tuple[list[Candidate], dict[str, str]]:
    """Returns the valid candidates, the untuned choice first; and why each other implementation cannot serve."""
    problem = backend_problem(call, pass_)
    default, backends = choice.rank(problem, pass_).best, backends_for(call)
    refused = {name: why for name, backend in backends.items() if (why := choice.refusal(backend, problem, pass_))}
    able = sorted((backends[name] for name in backends if name not in refused), key=lambda each: each is not default)
    return [Candidate(each.name, settings) for each in able for settings in each.candidates(problem, pass_)], refused


def choose_kernel(call: Problem, pass_: Pass, default: Backend) -> KernelChoice:
    """The stored winner, if there is one and it is valid here. Otherwise `default`, untuned."""
    kernel = _stored_choice(call, pass_, default)
    if isinstance(pass_, ForwardPass):
        return kernel
    # Both passes must agree on some settings, and the forward pass may have been tuned alone, or again.
    forward = _stored_choice(call, FORWARD, default)
    common = common_settings(forward.backend, forward.settings) if forward.backend is kernel.backend else ()
    return kernel._replace(settings=Settings.create(**dict(kernel.settings) | dict(common)))


def choose_for_tangents(call: Problem, order: int, default: Backend) -> KernelChoice:
    """A pass that has tangents is never tuned, but it must recompute exactly the scores of the forward pass."""
    if not default.has_kernel_for(call, order):
        return KernelChoice(choice.BLOCKWISE, warning=choice.higher_order_warning(default, call))
    forward = _stored_choice(call, FORWARD, default)
    settings = forward.settings if forward.backend is default else Settings()
    return KernelChoice(default, common_settings(default, settings))


def _stored_choice(call: Problem, pass_: Pass, default: Backend) -> KernelChoice:
    winner, problem = stored_winners(call).get(pass_.name), backend_problem(call, pass_)
    if winner is None:
        return KernelChoice(default, warning=choice.performance_warning(problem, pass_) if default.platform else None)

    name, settings = winner
    backend = backends_for(call).get(name)
    if backend is choice.CUDNN and call.has_lse_cotangent:
        return KernelChoice(default)  # It won where the same call had no such cotangent.
    reason = choice.refusal(backend, problem, pass_) if backend else "there is no such implementation here"
    if backend and not reason and settings in backend.candidates(problem, pass_):
        return KernelChoice(backend, settings, is_tuned=True, warning=choice.performance_warning(problem, pass_))
    return KernelChoice(
        default,
        warning=f"jax_attn cannot use the tuning file's choice of {name} for a {pass_.name} pass, which runs untuned: "
        f"{reason or 'its settings are not valid here'}. Run `jax_attn.tune` again.",
    )


def stored_winners(call: Problem) -> dict[str, Candidate]:
    """By the name of the pass. A call with precise gradients that was never tuned takes the winners of the same call
    without them, since the remainder changes no tile."""
    winners = [winner for winner in call.config.winners if winner.device_kind == call.target.device_kind]
    for each in (call, replace(call, config=replace(call.config, precise_gradients=False))) if winners else ():
        key = each.tuning_key
        if found := {winner.pass_name: winner.candidate for winner in winners if winner.tuning_key == key}:
            return found
    return {}


def common_settings(backend: Backend, settings: Settings) -> Settings:
    """The part of `settings` that the call's other pass must agree with."""
    return Settings(item for item in settings if item[0] in backend.common_settings)
