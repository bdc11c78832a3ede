"""The public function of the tuner."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jax_attn._api import defaults
from jax_attn._core import tuning_file
from jax_attn._problem.problem import Problem
from jax_attn._problem.tuning import Direction, Winner
from jax_attn._tools.text_table import text_table
from jax_attn._tools.tuner.trials import Attempt, attempts_at, winners_of


def tune(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Finds the fastest way to run each attention call in `function` on this machine, and stores it for later compiles.

    For each call, at its size on one device, and for each pass that `function` makes, every valid candidate is checked
    against the definition and then timed, on made-up data. A table shows the times. The winners go to the tuning file,
    and JAX's caches are cleared, so that functions which are already compiled get them too.

    Args:
        function: anything that `jax.jit` takes or returns. It is compiled, and never run. To tune the backward pass,
            give one that takes a gradient, such as the whole training step.
        *args, **kwargs: its arguments, which may be `jax.ShapeDtypeStruct`s.

    Raises:
        ValueError: if `function` makes no call that has candidates.
        RuntimeError: if no candidate for some pass was right. The other winners are still stored.
    """
    if not callable(function):
        raise TypeError(f"`function` must be callable, got {type(function).__name__}. Pass it, and then its arguments.")
    calls = calls_in(function, *args, **kwargs)
    tried, unserved = 0, []
    for number, (call, directions) in enumerate(calls, 1):
        print(f"Call {number} of {len(calls)}, on {call.target.kind}: {call.label}", flush=True)
        attempts = attempts_at(call, directions)
        winners = winners_of(call, attempts)
        print(table_of(attempts, winners), end="\n\n", flush=True)
        if winners:  # At once, so that an interruption loses only one call.
            tuning_file.store(Winner(call.target.kind, call.label, each.direction, each.candidate) for each in winners)
        contested = {attempt.direction for attempt in attempts if attempt.is_default}
        unserved += [
            f"the {direction} pass of call {number}"
            for direction in sorted(contested - {each.direction for each in winners})
        ]
        tried += len(contested)
    jax.clear_caches()

    if not tried:
        raise ValueError(
            "`function` makes no attention call that jax_attn's kernels serve, so there is nothing to tune. Its result "
            "must depend on one, with an `implementation` other than 'xla' and 'cudnn'. See `jax_attn.explain`."
        )
    if unserved:
        raise RuntimeError(f"No candidate was right for {', '.join(unserved)}. Run `python -m jax_attn check`.")
    print(f"The winners are in {tuning_file.path()}")


@dataclass(frozen=True)
class _Watcher:
    """It is part of the calls' identity, so no cache can hold a program that would skip it."""

    identity: uuid.UUID = field(default_factory=uuid.uuid4)
    seen: list[tuple[Problem, Direction]] = field(default_factory=list, compare=False, repr=False)

    def __call__(self, call: Problem, direction: Direction) -> None:
        self.seen.append((replace(call, config=replace(call.config, watcher=None)), direction))


def calls_in(function: Any, /, *args: Any, **kwargs: Any) -> list[tuple[Problem, set[Direction]]]:
    """Each different call as one device sees it, with the passes that are made."""
    with defaults.watched_by(watcher := _Watcher()):
        lowered = (function if hasattr(function, "lower") else jax.jit(function)).lower(*args, **kwargs)
        if "CustomSPMDPartitioning" in lowered.as_text():  # On Auto axes, XLA divides a call while it compiles.
            lowered.compile()

    calls: dict[tuple[str, str], tuple[Problem, set[Direction]]] = {}
    for call, direction in watcher.seen:
        first, directions = calls.get((call.target.kind, call.label), (call, set()))
        calls[call.target.kind, call.label] = (call if call.has_row_gradient else first), directions | {direction}
    return list(calls.values())


def table_of(attempts: list[Attempt], winners: list[Attempt]) -> str:
    """The fastest first. Those with no time follow the table, each with its reason."""
    untuned = {attempt.direction: attempt.seconds for attempt in attempts if attempt.is_default}

    def named(attempt: Attempt) -> tuple[str, str, str]:
        name, settings = attempt.candidate
        return attempt.direction, name, " ".join(f"{key}={value}" for key, value in settings if value or value is False)

    def row(attempt: Attempt, seconds: float) -> tuple[str, ...]:
        marks = ["winner"] * any(attempt is winner for winner in winners) + ["untuned"] * attempt.is_default
        before = untuned[attempt.direction]
        return (*named(attempt), ", ".join(marks), f"{seconds * 1e3:.3f}", f"{before / seconds:.2f}" if before else "")

    ranked = sorted(attempts, key=lambda attempt: (attempt.direction != "forward", attempt.seconds or 0))
    rows = [row(attempt, attempt.seconds) for attempt in ranked if attempt.seconds]
    lines = [text_table(("pass", "implementation", "settings", "", "ms", "speed-up"), rows, left=4)] * bool(rows)
    lines += [f"{' '.join(filter(None, named(attempt)))}: {attempt.problem}" for attempt in ranked if attempt.problem]
    return "\n".join(lines) or "There are no kernels for this device."
