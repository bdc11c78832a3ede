"""`tune`, the public function."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jax_attn._api import defaults
from jax_attn._core import same_program, tuning_file
from jax_attn._problem import Pass, Problem
from jax_attn._problem.passes import FORWARD
from jax_attn._problem.tuning import Winner
from jax_attn._tools.text_table import text_table
from jax_attn._tools.tuner.trials import Attempt, ObservedCall, attempts_at, winners_of


def tune(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Finds the fastest kernel settings for each attention call in `function`, and stores them for later runs.

    It checks and times every candidate on generated data, and prints a table of the times. Then it writes the fastest
    to the tuning file and clears JAX's caches, so that functions which are already compiled use them too.

    Args:
        function: Anything that `jax.jit` accepts or returns. It is compiled but never run. To tune the backward pass
            too, pass a function that takes a gradient, such as your training step.
        *args: Its positional arguments. Arrays may be `jax.ShapeDtypeStruct`s. As with `jax.jit`, a flag is traced
            unless `function` declares it static.
        **kwargs: Its keyword arguments.

    Raises:
        OSError: If the tuning file cannot be written.
        ValueError: If `function` makes no attention call that can be tuned.
        RuntimeError: If every candidate for some pass was wrong, in which case the other results are still stored. Or
            if a candidate breaks the CUDA context, which ends the tuning.
    """
    if not callable(function):
        raise TypeError(f"`function` must be callable, got {type(function).__name__}. Pass it, and then its arguments.")
    tuning_file.require_writable()
    uses = calls_in(function, *args, **kwargs)
    contests, unserved = 0, []
    for number, use in enumerate(uses, 1):
        print(f"Call {number} of {len(uses)}, on {use.call.target.device_kind}: {use.call.tuning_key}", flush=True)
        attempts = attempts_at(use)
        winners = winners_of(use.call, attempts)
        print(table_of(attempts, winners), end="\n\n", flush=True)
        _adopt(use.call, winners)

        contested = {attempt.pass_.name for attempt in attempts if attempt.is_default}
        lost = sorted(contested - {winner.pass_.name for winner in winners})
        unserved += [f"the {name} pass of call {number}" for name in lost]
        contests += len(contested)

    if not contests:
        raise ValueError(
            "`function` makes no attention call that jax_attn's kernels serve, so there is nothing to tune. Its result "
            "must depend on one, with an `implementation` other than 'xla' and 'blockwise'. See `jax_attn.explain`."
        )
    if unserved:
        raise RuntimeError(f"No candidate was right for {', '.join(unserved)}. Run `python -m jax_attn check`.")
    print(f"The winners are in {tuning_file.path()}")
    if same_program.shares_winners():
        print(
            "A job of several processes keeps the winners that it began with. Copy the file to every host, and restart."
        )


def _adopt(call: Problem, winners: list[Attempt]) -> None:
    """Stores one call's winners at once, so that an interruption loses only the call in progress."""
    if winners:
        key = (call.target.device_kind, call.tuning_key)
        tuning_file.store(Winner(*key, each.pass_.name, each.candidate) for each in winners)
        jax.clear_caches()


@dataclass(frozen=True)
class _Watcher:
    """Records each pass that is lowered. It is part of `Config` and unique, so no cached program can skip it."""

    identity: uuid.UUID = field(default_factory=uuid.uuid4)
    uses: dict[tuple[str, str], ObservedCall] = field(default_factory=dict, compare=False, repr=False)

    def __call__(self, call: Problem, pass_: Pass) -> None:
        call = replace(call, config=replace(call.config, watcher=None))
        use = self.uses.setdefault((call.target.device_kind, call.tuning_key), ObservedCall(call, {}))
        use.add(pass_)
        if call.has_lse_cotangent:
            use.call = call


def calls_in(function: Any, /, *args: Any, **kwargs: Any) -> list[ObservedCall]:
    """Returns each distinct attention call in `function`, as one device sees it."""
    with defaults.watched_by(watcher := _Watcher()):
        lowered = (function if hasattr(function, "lower") else jax.jit(function)).lower(*args, **kwargs)
        if "CustomSPMDPartitioning" in lowered.as_text():  # On Auto axes, XLA divides a call while it compiles.
            lowered.compile()
    return list(watcher.uses.values())


def table_of(attempts: list[Attempt], winners: list[Attempt]) -> str:
    """The fastest first. Those with no time follow the table, each with its reason."""
    untuned = {attempt.pass_: attempt.seconds for attempt in attempts if attempt.is_default}

    def named(attempt: Attempt) -> tuple[str, str, str]:
        name, settings = attempt.candidate
        words = (f"{key}={value}" for key, value in settings if value or value is False)
        return attempt.pass_.name, name, " ".join(words)

    def row(attempt: Attempt, seconds: float) -> tuple[str, ...]:
        marks = ["winner"] * any(attempt is winner for winner in winners) + ["untuned"] * attempt.is_default
        before = untuned[attempt.pass_]
        return (*named(attempt), ", ".join(marks), f"{seconds * 1e3:.3f}", f"{before / seconds:.2f}" if before else "")

    ranked = sorted(attempts, key=lambda attempt: (attempt.pass_ != FORWARD, attempt.seconds or 0))
    rows = [row(attempt, attempt.seconds) for attempt in ranked if attempt.seconds]
    lines = [text_table(("pass", "implementation", "settings", "", "ms", "speed-up"), rows, left=4)] * bool(rows)
    lines += [f"{' '.join(filter(None, named(attempt)))}: {attempt.error}" for attempt in ranked if attempt.error]
    return "\n".join(lines) or "There are no kernels for this device."
