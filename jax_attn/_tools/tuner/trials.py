"""Checks and times every candidate for one call on one device."""

import functools
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
from rich.console import Console
from rich.progress import track

from jax_attn._core import passes, tuned
from jax_attn._problem.operands import RESULTS, Arrays
from jax_attn._problem.problem import Problem
from jax_attn._problem.signature import forward
from jax_attn._problem.tuning import DIRECTIONS, Candidate, Direction, Winner
from jax_attn._tools import machine
from jax_attn._tools.bench import timing
from jax_attn._tools.tuner import checking, samples

_SECONDS = 0.2  # For which each candidate is timed.
_CLEAR_LEAD = 0.02  # A smaller one over the untuned choice may be noise.


@dataclass
class Attempt:
    direction: Direction
    candidate: Candidate
    is_default: bool = False
    seconds: float | None = None
    problem: str = ""  # Why it has no time.


@dataclass
class Use:
    """A call on one device, and what a function makes of it."""

    call: Problem
    outputs: set[str]  # Of all its passes.

    @property
    def directions(self) -> list[Direction]:
        is_made = {"forward": "output" in self.outputs, "backward": any(name.startswith("d_") for name in self.outputs)}
        return [direction for direction in DIRECTIONS if is_made[direction]]

    @property
    def gradients(self) -> tuple[str, ...]:
        """Those that the backward kernels would write."""
        return ("d_query", "d_key", "d_value", *self.outputs & {"d_bias"}) * ("backward" in self.directions)


def attempts_at(use: Use) -> list[Attempt]:
    """Every candidate of its passes, and each implementation that cannot serve them."""
    call = use.call
    attempts, valid = [], []
    for direction in use.directions:
        own = call if direction == "backward" else replace(call, has_row_gradient=False)
        candidates, refused = tuned.candidates(own, direction)
        valid += (more := [Attempt(direction, each, each is candidates[0]) for each in candidates])
        attempts += more + [
            Attempt(direction, Candidate(name), problem=f"not tried: {why}") for name, why in refused.items()
        ]
    if valid:
        device = machine.devices().get(call.target.platform, jax.local_devices())[0]
        with jax.set_mesh(None), jax.default_device(device):
            _measure(use, valid, device)
    return attempts


def winners_of(call: Problem, attempts: list[Attempt]) -> list[Attempt]:
    """One for each pass that has a right candidate. Where the passes must agree on a setting, the best pair."""

    def cost(attempt: Attempt) -> float:
        return (attempt.seconds or 0) * (1 if attempt.is_default else 1 + _CLEAR_LEAD)

    teams: dict[Any, dict[Direction, Attempt]] = {}
    for attempt in sorted((attempt for attempt in attempts if attempt.seconds), key=cost):
        name, settings = attempt.candidate
        common = tuned.common_part(tuned.backends_for(call)[name], settings)
        teams.setdefault(common, {}).setdefault(attempt.direction, attempt)
    best = min(teams.values(), key=lambda team: (-len(team), sum(map(cost, team.values()))), default={})
    return [best[direction] for direction in DIRECTIONS if direction in best]


def _measure(use: Use, attempts: list[Attempt], device: jax.Device) -> None:
    """Gives each a time or a problem. They are compiled in other threads, and checked in this one."""
    call = use.call
    arrays = jax.device_put(samples.arrays_for(call), device)
    expected = checking.reference(call, arrays, use.gradients)
    if use.gradients:
        arrays |= jax.jit(functools.partial(_statistics, call))(arrays)

    def compiled(attempt: Attempt) -> Callable[[], Arrays]:
        return functools.partial(jax.jit(functools.partial(_one_pass, use, attempt)).lower(arrays).compile(), arrays)

    works = {}
    with ThreadPoolExecutor(machine.cores()) as pool:
        programs = [pool.submit(compiled, attempt) for attempt in attempts]
        for at, attempt in enumerate(_with_progress("compiling and checking", attempts)):
            try:
                run = programs[at].result()
                # On a GPU, XLA first launches the kernels directly, then captures a graph, and then replays that.
                for _ in range(1 if device.platform == "cpu" else 3):
                    attempt.problem = attempt.problem or checking.fault_in(call, run(), expected)
            except Exception as failure:
                attempt.problem = _failed(failure)
            if not attempt.problem:
                works[at] = (timing.Work(run, jax.block_until_ready), _SECONDS)

    failures: dict[int, Exception] = {}
    progress = functools.partial(_with_progress, "timing")
    for at, taken in timing.interleave(works, device.platform == "cpu", failures, progress).items():
        attempts[at].seconds = statistics.median(taken)
    for at, error_raised in failures.items():
        attempts[at].problem = _failed(error_raised)


def _statistics(call: Problem, arrays: Arrays) -> Arrays:
    """What a backward pass takes from the forward pass."""
    config = replace(call.config, winners=(), watcher=_quietly)
    results = forward(passes.on(call.target), config, {name: arrays[name] for name in call.shapes})
    return {name: results[name] for name, *_ in RESULTS}


def _one_pass(use: Use, attempt: Attempt, arrays: Arrays) -> Arrays:
    """As it would run if the candidate had won."""
    call = use.call
    winner = Winner(call.target.kind, call.label, attempt.direction, attempt.candidate)
    config, run = replace(call.config, winners=(winner,), watcher=None), passes.on(call.target)
    if attempt.direction == "forward":
        return forward(run, config, {name: arrays[name] for name in call.shapes})
    return run(config, arrays, use.gradients)


def _quietly(call: Problem, outputs: tuple[str, ...]) -> None:
    """A call that is watched gives no advice to tune it."""


def _with_progress(doing: str, items: list[Any]) -> Iterable[Any]:
    """The bar is drawn only between items, so that it takes nothing from what is being timed."""
    return track(items, doing, console=Console(stderr=True), transient=True, auto_refresh=False)


def _failed(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
