"""Falls back to the next implementation when verification vetoes a kernel."""

import logging
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from jax_attn._backends.cuda.verdicts import Verdict
from jax_attn._core import choice
from jax_attn._core.sharding import hosts
from jax_attn._core.tuned import KernelChoice
from jax_attn._problem import Pass, Problem
from jax_attn._problem.softmax import BatchInvariant

Result = TypeVar("Result")


class Veto(Exception):
    """Raised by a `Gate`, from within the backend that was about to launch the kernel."""

    def __init__(self, verdict: Verdict, report: str) -> None:
        super().__init__(str(verdict))
        self.verdict, self.report = verdict, report


class Admission(NamedTuple, Generic[Result]):
    """The kernel that passed verification, and what running it gave."""

    kernel: KernelChoice | None  # None if it was vetoed, and nothing may take its place.
    result: Result | None
    vetoes: dict[str, Veto]  # By implementation, in the order in which they were tried.


def first_admitted(
    first: KernelChoice, problem: Problem, pass_: Pass, run: Callable[[KernelChoice], Result]
) -> Admission[Result]:
    """Tries `first`, and after a veto the untuned implementations in their order of preference."""
    vetoes: dict[str, Veto] = {}
    kernel: KernelChoice | None = first
    others = _next_best(first, problem, pass_)
    while kernel:
        try:
            return Admission(kernel, run(kernel), vetoes)
        except Veto as veto:
            vetoes[kernel.backend.name] = veto
            kernel = None if _why_no_fallback(problem) else next(others)
    return Admission(None, None, vetoes)


def _next_best(first: KernelChoice, problem: Problem, pass_: Pass) -> Iterator[KernelChoice]:
    for backend in choice.rank(problem, pass_).able:
        if backend is not first.backend or first.settings:
            yield KernelChoice(backend)


def result_of(admission: Admission[Result], problem: Problem) -> Result:
    """Returns the result. Raises if no kernel was admitted, and warns if it was not the first choice."""
    if admission.kernel is None or admission.result is None:
        (veto,) = admission.vetoes.values()
        raise RuntimeError(f"jax_attn will not run a kernel: {veto}. {_why_no_fallback(problem)}\n{veto.report}")
    if admission.vetoes:
        veto, name = next(iter(admission.vetoes.values())), admission.kernel.backend.name
        failures = "; ".join(dict.fromkeys(map(str, admission.vetoes.values())))
        untuned = "untuned " if name in admission.vetoes else ""
        message = (
            f"jax_attn falls back to {untuned}`{name}`, which is slower, after checking its kernels on this GPU: "
            f"{failures}. Your results are not affected.\n{veto.report}"
        )
        logging.getLogger("jax_attn").info(message)
        # One fault is often in many kernels. `explain` and `python -m jax_attn info` list them all.
        choice.warn_once(message, subject=f"{', '.join(admission.vetoes)} gave way to {name}")
    return admission.result


def _why_no_fallback(problem: Problem) -> str | None:
    """Explains, with the remedy, why a vetoed kernel cannot be replaced. None if it can."""
    if hosts.are_several():
        return (
            "With several processes it does not fall back, since all must compile the same program. Name another "
            "`implementation` in all of them, such as 'cuda_sm80' or 'blockwise'."
        )
    if problem.config.find(BatchInvariant):
        return "Another kernel would give other bits. Leave `batch_invariant` out to get one that passes."
    if named := problem.config.implementation:
        return f"The call asks for `implementation={named!r}`. Pass `implementation=None` to get one that passes."
    return None
