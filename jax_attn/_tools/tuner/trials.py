"""Checks and times every candidate for one call on one device."""

import functools
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
from rich.console import Console
from rich.progress import track

from jax_attn._core import device_pass, tuned
from jax_attn._core.verification import check, comparison, first_use, reference
from jax_attn._problem import Arrays, Pass, Problem, Settings
from jax_attn._problem.operands import INPUTS, OUTPUT
from jax_attn._problem.passes import BACKWARD, FORWARD, BackwardPass, ForwardPass
from jax_attn._problem.rows import split_output
from jax_attn._problem.scores import BIAS
from jax_attn._problem.tuning import Candidate, Winner
from jax_attn._tools import machine
from jax_attn._tools.bench import timing
from jax_attn._tools.tuner import samples

Item = TypeVar("Item")

_SECONDS = 0.2  # For which each candidate is timed.
_CLEAR_LEAD = 0.02  # A smaller one over the untuned choice may be noise.


@dataclass
class Attempt:
    pass_: Pass
    candidate: Candidate
    is_default: bool = False
    seconds: float | None = None
    error: str = ""  # Why it has no time.


@dataclass
class ObservedCall:
    """A call on one device, and the passes that the tuned function runs of it."""

    call: Problem
    passes: dict[str, Pass]  # By name. The backward pass has the gradients that the backward kernels would write.

    def add(self, pass_: Pass) -> None:
        if isinstance(pass_, BackwardPass):
            has_bias = BIAS in pass_.wrt or self.passes.get(pass_.name) == BackwardPass((*INPUTS, BIAS))
            pass_ = BackwardPass(INPUTS + (BIAS,) * has_bias)
        self.passes[pass_.name] = pass_


def attempts_at(use: ObservedCall) -> list[Attempt]:
    """Measures every candidate of the call's passes. Implementations that cannot serve one are listed with why."""
    call = use.call
    attempts, valid = [], []
    for pass_ in sorted(use.passes.values(), key=lambda pass_: pass_ != FORWARD):
        own = call if isinstance(pass_, BackwardPass) else replace(call, has_lse_cotangent=False)
        candidates, refused = tuned.candidates(own, pass_)
        valid += (more := [Attempt(pass_, each, each is candidates[0]) for each in candidates])
        attempts += more + [Attempt(pass_, Candidate(name), error=f"not tried: {why}") for name, why in refused.items()]
    if valid:
        device = machine.devices().get(call.target.platform, jax.local_devices())[0]
        with jax.set_mesh(None), jax.default_device(device):
            _measure(use, valid, device)
    return attempts


def winners_of(call: Problem, attempts: list[Attempt]) -> list[Attempt]:
    """The fastest correct attempt at each pass. Where the passes must agree on a setting, the fastest pair."""

    def cost(attempt: Attempt) -> float:
        return (attempt.seconds or 0) * (1 if attempt.is_default else 1 + _CLEAR_LEAD)

    teams: dict[Settings, dict[Pass, Attempt]] = {}
    for attempt in sorted((attempt for attempt in attempts if attempt.seconds), key=cost):
        name, settings = attempt.candidate
        common = tuned.common_settings(tuned.backends_for(call)[name], settings)
        teams.setdefault(common, {}).setdefault(attempt.pass_, attempt)
    best = min(teams.values(), key=lambda team: (-len(team), sum(map(cost, team.values()))), default={})
    return sorted(best.values(), key=lambda attempt: attempt.pass_ != FORWARD)


def _measure(use: ObservedCall, attempts: list[Attempt], device: jax.Device) -> None:
    """Gives each attempt a time or an error. They are compiled on other threads, and checked on this one."""
    call, dtype = use.call, comparison.coarsest_dtype(use.call)
    arrays = jax.device_put(samples.arrays_for(call), device)
    expected, statistics_for_backward = jax.jit(functools.partial(_expected, use))(arrays)
    arrays |= statistics_for_backward

    def compiled(attempt: Attempt) -> Callable[[], Arrays]:
        return functools.partial(jax.jit(functools.partial(_one_pass, use, attempt)).lower(arrays).compile(), arrays)

    works = {}
    with ThreadPoolExecutor(machine.cores()) as pool:
        programs = [pool.submit(compiled, attempt) for attempt in attempts]
        for at, attempt in enumerate(_with_progress("compiling and checking", attempts)):
            try:
                run = programs[at].result()
                for results in comparison.results_to_check(run):
                    deviation = comparison.worst_deviation(
                        comparison.with_latent_gradient(call.config, results),
                        expected,
                        dtype,
                        call.target.platform,
                        call.needs_split_tf32,
                    )
                    if deviation.is_wrong:
                        attempt.error = f"WRONG: {deviation}"
                        break
            except Exception as failure:
                attempt.error = _failed(failure)
                _stop_if_broken(device, [attempt], programs)
            if not attempt.error:
                works[at] = (timing.Work(run, jax.block_until_ready), _SECONDS)

    failures: dict[int, Exception] = {}
    progress = functools.partial(_with_progress, "timing")
    for at, taken in timing.interleave(works, device.platform == "cpu", failures, progress).items():
        attempts[at].seconds = statistics.median(taken)
    for at, error_raised in failures.items():
        attempts[at].error = _failed(error_raised)
    _stop_if_broken(device, [attempts[at] for at in failures], programs)


def _stop_if_broken(device: jax.Device, failed: list[Attempt], programs: list[Future[Callable[[], Arrays]]]) -> None:
    """After a fault that breaks the CUDA context, every later candidate would fail for no fault of its own."""
    if failed and check.is_context_broken(device):
        for program in programs:
            program.cancel()
        (name, settings), pass_ = failed[0].candidate, failed[0].pass_
        raise RuntimeError(
            f"`tune` has stopped, since the {pass_.name} pass of {name} with {dict(settings)} left the GPU unusable "
            f"for this process ({failed[0].error}). The winners of earlier calls are stored. Please report it with "
            "the output of `python -m jax_attn info`, and tune this call with another `implementation` meanwhile."
        )


def _expected(use: ObservedCall, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Returns the reference's results, and the forward results that backward candidates take as inputs."""
    call = use.call
    _, results = reference.run_pass(call, FORWARD, arrays)
    if BACKWARD.name not in use.passes:
        return results, {}
    given, gradients = reference.run_pass(call, use.passes[BACKWARD.name], arrays)
    given |= split_output(given[OUTPUT], call.dtype)
    gradients = comparison.with_latent_gradient(call.config, gradients)
    return results | gradients, {each: given[each] for each in call.config.results if each in given}


def _one_pass(use: ObservedCall, attempt: Attempt, arrays: Arrays) -> Arrays:
    """Runs the attempt's pass exactly as it would run if its candidate had won."""
    call = use.call
    winner = Winner(call.target.device_kind, call.tuning_key, attempt.pass_.name, attempt.candidate)
    config = replace(call.config, winners=(winner,), watcher=None)
    run = device_pass.runner_for(call.target, first_use.gate_for_tuning(call.target))
    if isinstance(attempt.pass_, ForwardPass):
        return run(config, FORWARD, {name: arrays[name] for name in call.shapes})
    return run(config, attempt.pass_, arrays)


def _with_progress(doing: str, items: list[Item]) -> Iterable[Item]:
    """The bar is drawn only between items, so that it takes nothing from what is being timed."""
    return track(items, doing, console=Console(stderr=True), transient=True, auto_refresh=False)


def _failed(error: Exception) -> str:
    return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
