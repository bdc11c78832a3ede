"""What serves a pass when verification vetoes a kernel."""

import logging
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from jax_attn._backends.cuda.verdicts import Verdict
from jax_attn._core import choice
from jax_attn._core.sharding import hosts
from jax_attn._core.tuned import Way
from jax_attn._problem.problem import Problem

Results = TypeVar("Results")


class Veto(Exception):
    """Raised by a `Gate`, from within the backend that was about to launch the kernel."""

    def __init__(self, verdict: Verdict, for_a_report: str) -> None:
        super().__init__(str(verdict))
        self.verdict, self.for_a_report = verdict, for_a_report


class Served(NamedTuple, Generic[Results]):
    way: Way | None  # None if it was vetoed, and nothing may take its place.
    results: Results | None
    vetoes: dict[str, Veto]  # By implementation, in the order in which they were tried.


def first_admitted(first: Way, problem: Problem, kind: choice.Kind, run: Callable[[Way], Results]) -> Served[Results]:
    """Tries `first`, and after a veto the untuned implementations in their order of preference."""
    vetoes: dict[str, Veto] = {}
    way: Way | None = first
    others = _next_in_line(first, problem, kind)
    while way:
        try:
            return Served(way, run(way), vetoes)
        except Veto as veto:
            vetoes[way.backend.name] = veto
            way = None if _why_no_fallback(problem) else next(others)
    return Served(None, None, vetoes)


def _next_in_line(first: Way, problem: Problem, kind: choice.Kind) -> Iterator[Way]:
    for backend in choice.consider(problem, kind).able:
        if backend is not first.backend or first.settings:
            yield Way(backend)


def results_of(served: Served[Results], problem: Problem) -> Results:
    """With an error if nothing served, and a warning if another implementation did."""
    if served.way is None or served.results is None:
        (veto,) = served.vetoes.values()
        raise RuntimeError(f"jax_attn will not run a kernel: {veto}. {_why_no_fallback(problem)}\n{veto.for_a_report}")
    if served.vetoes:
        veto, name = next(iter(served.vetoes.values())), served.way.backend.name
        failures = "; ".join(dict.fromkeys(map(str, served.vetoes.values())))
        untuned = "untuned " if name in served.vetoes else ""
        message = (
            f"jax_attn falls back to {untuned}`{name}`, which is slower, after checking its kernels on this GPU: "
            f"{failures}. Your results are not affected.\n{veto.for_a_report}"
        )
        logging.getLogger("jax_attn").info(message)
        # One fault is often in many kernels. `explain` and `python -m jax_attn info` list them all.
        choice.warn_once(message, subject=f"{', '.join(served.vetoes)} gave way to {name}")
    return served.results


def _why_no_fallback(problem: Problem) -> str | None:
    """With the remedy."""
    if hosts.are_several():
        return (
            "With several processes it does not fall back, since all must compile the same program. Name another "
            "`implementation` in all of them, such as 'cuda_sm80' or 'blockwise'."
        )
    if named := problem.config.implementation:
        return f"The call asks for `implementation={named!r}`. Pass `implementation=None` to get one that passes."
    return None
