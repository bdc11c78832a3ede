"""Checks and times every candidate for one call on one device."""

import functools
import statistics
from collections.abc import Callable, Collection, Iterable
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
from jax_attn._tools import machine, mismatch
from jax_attn._tools.bench import timing
from jax_attn._tools.tuner import samples

_SECONDS = 0.2  # For which each candidate is timed.
_CLEAR_LEAD = 0.02  # A smaller one over the untuned choice may be noise.


@dataclass
class Attempt:
    direction: Direction
    candidate: Candidate
    is_default: bool = False
    seconds: float | None = None
    problem: str = ""  # Why it has no time.


def attempts_at(call: Problem, directions: Collection[Direction]) -> list[Attempt]:
    """Every candidate of those passes, and each implementation that cannot serve them."""
    attempts, valid = [], []
    for direction in (direction for direction in DIRECTIONS if direction in directions):
        own = call if direction == "backward" else replace(call, has_row_gradient=False)
        candidates, refused = tuned.candidates(own, direction)
        valid += (more := [Attempt(direction, each, each is candidates[0]) for each in candidates])
        attempts += more + [
            Attempt(direction, Candidate(name), problem=f"not tried: {why}") for name, why in refused.items()
        ]
    if valid:
        device = machine.devices().get(call.target.platform, jax.local_devices())[0]
        with jax.set_mesh(None), jax.default_device(device):
            _measure(call, valid, device)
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


def _measure(call: Problem, attempts: list[Attempt], device: jax.Device) -> None:
    """Gives each a time or a problem. They are compiled in other threads, and checked in this one."""
    has_backward = any(attempt.direction == "backward" for attempt in attempts)
    arrays = jax.device_put(samples.arrays_for(call), device)
    expected = samples.reference(call, arrays, has_backward)
    if has_backward:
        arrays |= jax.jit(functools.partial(_statistics, call))(arrays)
    allowed = mismatch.tolerance(call.dtype.name, call.target.platform)

    def compiled(attempt: Attempt) -> Callable[[], Arrays]:
        return functools.partial(jax.jit(functools.partial(_one_pass, call, attempt)).lower(arrays).compile(), arrays)

    works = {}
    with ThreadPoolExecutor(machine.cores()) as pool:
        programs = [pool.submit(compiled, attempt) for attempt in attempts]
        for at, attempt in enumerate(_with_progress("compiling and checking", attempts)):
            try:
                run = programs[at].result()
                where, error = mismatch.worst_on_device(functools.partial(_comparable, run), expected)
            except Exception as failure:
                attempt.problem = _failed(failure)
            else:
                if error <= allowed:
                    works[at] = (timing.Work(run, jax.block_until_ready), _SECONDS)
                else:
                    attempt.problem = f"WRONG: error {error:.1e} in {where}, {allowed:.1e} allowed"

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


def _one_pass(call: Problem, attempt: Attempt, arrays: Arrays) -> Arrays:
    """As it would run if the candidate had won."""
    winner = Winner(call.target.kind, call.label, attempt.direction, attempt.candidate)
    config, run = replace(call.config, winners=(winner,), watcher=None), passes.on(call.target)
    if attempt.direction == "forward":
        return forward(run, config, {name: arrays[name] for name in call.shapes})
    return run(config, arrays, tuple(f"d_{operand.name}" for operand in config.operands if operand.has_gradient))


def _comparable(run: Callable[[], Arrays]) -> Arrays:
    return samples.comparable(run())


def _quietly(call: Problem, direction: Direction) -> None:
    """A call that is watched gives no advice to tune it."""


def _with_progress(doing: str, items: list[Any]) -> Iterable[Any]:
    """The bar is drawn only between items, so that it takes nothing from what is being timed."""
    return track(items, doing, console=Console(stderr=True), transient=True, auto_refresh=False)


def _failed(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
