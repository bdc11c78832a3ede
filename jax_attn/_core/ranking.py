"""Runs a pass of `top_keys` on one device: handles empty inputs, and chooses an implementation."""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_attn._backends import ranking, unpacked
from jax_attn._backends.backend import Backend
from jax_attn._backends.cpu import ranking as cpu_ranking
from jax_attn._backends.cuda import ranking as cuda_ranking
from jax_attn._core import choice, device_pass, fallback
from jax_attn._core.tuned import KernelChoice
from jax_attn._problem import Arrays, Config, Pass, Problem, Runner, Target
from jax_attn._problem.kernel_use import Gate
from jax_attn._problem.operands import KEY, QUERY, sum_to
from jax_attn._problem.passes import FORWARD, FactorPass, TopKeysPass
from jax_attn._problem.ranking import BEST_KEYS, BEST_SCORES
from jax_attn._problem.storage import Storage

_IMPLEMENTATIONS: dict[str, Callable[[Problem, TopKeysPass, Arrays], Arrays]] = {
    "cuda_sm80": cuda_ranking.run,
    "cpu": cpu_ranking.run,
    "blockwise": ranking.run_in_chunks,
    "xla": ranking.run_whole,
}
_IN_CHUNKS = "plain JAX over chunks of queries"
_FILLERS = {BEST_KEYS: -1, BEST_SCORES: -jnp.inf}


def runner_for(target: Target, gate: Gate | None = None) -> Runner:
    """With a `gate`, the GPU kernel is verified first, and `blockwise` replaces it if it fails."""

    def run(config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
        assert isinstance(pass_, TopKeysPass)
        shapes = {
            result: arrays[KEY].shape if result == KEY.gradient else config.full_shape(result, arrays)
            for result in pass_.results(config)
        }
        if 0 in config.sizes(arrays).values():
            dtype = arrays[QUERY].dtype
            return {x: jnp.full(shapes[x], _FILLERS.get(x, 0), config.result_dtype(x, dtype)) for x in shapes}
        problem = replace(Problem.create(config, target, arrays), gate=gate)
        run_on = functools.partial(_run_on, problem, pass_, device_pass.flatten_batch(config, arrays))
        first = KernelChoice(_choose(problem, pass_))
        found = fallback.result_of(fallback.first_admitted(first, problem, FORWARD, run_on), problem)
        if KEY.gradient in found:
            sums = device_pass.unflatten_batch(problem, KEY, found[KEY.gradient])
            return {KEY.gradient: sum_to(sums, shapes[KEY.gradient])}
        return {result: found[result].reshape(shape) for result, shape in shapes.items()}

    return run


def _run_on(problem: Problem, pass_: TopKeysPass, arrays: Arrays, kernel: KernelChoice) -> Arrays:
    with jax.named_scope(pass_.name):
        if _copies_keys(problem, kernel.backend):
            problem, arrays = unpacked.with_plain_keys(problem, arrays)
        return _IMPLEMENTATIONS[kernel.backend.name](problem, pass_, arrays)


def _copies_keys(problem: Problem, backend: Backend) -> bool:
    """Only the CPU's kernel ranks a cache's keys as they are stored."""
    return problem.config.find(Storage) is not None and backend.name != "cpu"


def refusals(problem: Problem) -> dict[str, str]:
    """For each implementation that cannot rank this call's keys, why not."""
    # The CPU's limits are those of attention on the same arrays.
    plain = replace(problem, config=Config(tuple(problem.config.find_all(Storage)), layout=problem.config.layout))

    def refusal(backend: Backend) -> str:
        if backend.name not in _IMPLEMENTATIONS:
            return "it has no kernel for `top_keys`"
        if backend.platform == problem.target.platform == "cuda":
            return "; ".join(cuda_ranking.refusals(problem))
        return choice.refusal(backend, plain)

    return {name: reason for name, backend in choice.BACKENDS.items() if (reason := refusal(backend))}


def best(problem: Problem) -> Backend | None:
    """The implementation that ranks. None if the one that was named cannot."""
    refused = refusals(problem)
    return next((x for x in choice.backends_named(problem.config.implementation) if x.name not in refused), None)


def describe(problem: Problem, backend: Backend) -> list[str]:
    """How it would run, for `explain`."""
    if backend.platform == "cuda":
        return [f"ranking: {cuda_ranking.describe(problem)}", f"derivatives, if wanted: {_IN_CHUNKS}"]
    how = {"cpu": "fused, with a running selection", "blockwise": _IN_CHUNKS, "xla": "plain JAX, all at once"}
    return [f"ranking and derivatives: {how[backend.name]}"]


def _choose(problem: Problem, pass_: TopKeysPass) -> Backend:
    """Raises if a named implementation cannot serve, and warns where plain JAX runs unasked."""
    asked, backend, refused = problem.config.implementation, best(problem), refusals(problem)
    if backend is None:
        reasons = "".join(f"\n  {each.name}: {refused[each.name]}" for each in choice.backends_named(asked))
        raise NotImplementedError(
            f"`implementation={asked!r}` cannot serve this call of `top_keys`:{reasons}\n"
            "Pass `implementation=None` to get one that can."
        )
    if backend.platform == "cuda" and isinstance(pass_, FactorPass):
        reason = "only the CPU has a kernel for its derivatives"
    elif backend is choice.BLOCKWISE and asked is None:
        local = (name for name in _IMPLEMENTATIONS if choice.BACKENDS[name].platform == problem.target.platform)
        reason = "".join(f"for `{name}`, {refused[name]}" for name in local) or f"{problem.target} has no kernel for it"
    else:
        return backend
    choice.warn_once(
        f"`top_keys` runs on `blockwise`, which is {_IN_CHUNKS}: {reason}. "
        "Pass `implementation='blockwise'`, or filter this warning, to accept that."
    )
    return choice.BLOCKWISE
