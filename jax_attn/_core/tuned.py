"""The candidates for a pass, and the one that a measurement has chosen among them."""

from dataclasses import replace
from typing import NamedTuple

import jax

from jax_attn._backends.backend import Backend
from jax_attn._core import choice
from jax_attn._core.shared_keys import Packing
from jax_attn._problem.problem import Problem
from jax_attn._problem.tuning import Candidate, Direction, Settings


class Way(NamedTuple):
    """How one device runs a pass."""

    backend: Backend
    settings: Settings = Settings()
    is_tuned: bool = False
    warning: str | None = None


def as_given_to_a_backend(call: Problem, direction: Direction) -> Problem:
    """With shared keys packed, and for the backward pass without the options that it has no use for."""
    shapes = call.shapes
    if (packing := Packing.of(call.config, shapes, direction == "forward")).labels:
        shapes = jax.eval_shape(packing.pack, shapes)
    config = call.config if direction == "forward" else call.config.for_derivative_kernels()
    return replace(Problem.of(config, call.target, shapes), has_row_gradient=call.has_row_gradient)


def backends_for(call: Problem) -> dict[str, Backend]:
    """The fused ones that the call's `implementation` allows on its platform."""
    asked = call.config.implementation
    return {
        backend.name: backend
        for backend in choice.BACKENDS.values()
        if backend.platform == call.target.platform and asked in (None, backend.name, backend.group)
    }


def candidates(call: Problem, direction: Direction) -> tuple[list[Candidate], dict[str, str]]:
    """Those that are valid, with the untuned choice first; and why each implementation that has none cannot serve."""
    problem = as_given_to_a_backend(call, direction)
    default, backends = choice.consider(problem, direction).backend, backends_for(call)
    refused = {
        name: reason for name, backend in backends.items() if (reason := choice.refusal(backend, problem, direction))
    }
    able = sorted((backends[name] for name in backends if name not in refused), key=lambda each: each is not default)
    return [
        Candidate(each.name, settings) for each in able for settings in each.candidates(problem, direction)
    ], refused


def way_of(call: Problem, direction: Direction, default: Backend) -> Way:
    """The stored winner, if there is one and it is valid here. `default` is the untuned choice."""
    way = _as_stored(call, direction, default)
    if direction == "forward":
        return way
    # The forward pass may have been tuned alone, or again.
    forward = _as_stored(call, "forward", default)
    common = common_part(forward.backend, forward.settings) if forward.backend is way.backend else ()
    return way._replace(settings=Settings.of(**dict(way.settings) | dict(common)))


def way_of_derivative(call: Problem, order: int, default: Backend) -> Way:
    """For a pass that has directions, which is never tuned. It must find the scores that the forward pass found."""
    if order > default.highest_order:
        return Way(choice.BLOCKWISE, warning=choice.beyond_the_kernels(default))
    forward = _as_stored(call, "forward", default)
    return Way(default, common_part(default, forward.settings) if forward.backend is default else Settings())


def _as_stored(call: Problem, direction: Direction, default: Backend) -> Way:
    winner, problem = stored_for(call).get(direction), as_given_to_a_backend(call, direction)
    if winner is None:
        return Way(default, warning=choice.slowness_warning(problem, direction) if default.platform else None)

    name, settings = winner
    backend = backends_for(call).get(name)
    if backend is choice.CUDNN and call.has_row_gradient:
        return Way(default)  # It won for a use of the same call that had no such gradient.
    reason = choice.refusal(backend, problem, direction) if backend else "there is no such implementation here"
    if backend and not reason and settings in backend.candidates(problem, direction):
        return Way(backend, settings, is_tuned=True, warning=choice.slowness_warning(problem, direction))
    return Way(
        default,
        warning=f"jax_attn cannot use the tuning file's choice of {name} for a {direction} pass, which runs untuned: "
        f"{reason or 'its settings are not valid here'}. Run `jax_attn.tune` again.",
    )


def stored_for(call: Problem) -> dict[Direction, Candidate]:
    """The remainder changes no tile, so a call with precise gradients that was never tuned takes its twin's winners."""
    if not call.config.winners:
        return {}
    for label in (call.label, replace(call, config=replace(call.config, precise_gradients=False)).label):
        own = (call.target.kind, label)
        if found := {each.direction: each.candidate for each in call.config.winners if (each.device, each.call) == own}:
            return found
    return {}


def common_part(backend: Backend, settings: Settings) -> Settings:
    """What a call's other pass must agree with."""
    return Settings(item for item in settings if item[0] in backend.common_settings)
