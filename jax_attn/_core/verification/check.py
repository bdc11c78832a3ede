"""Runs one kernel on its samples, on the GPU, and gives the verdict.

It is called while the user's program is traced or compiled. So all its work with JAX is done on other threads, which
are outside that trace, its mesh and its settings.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np

from jax_attn._backends.cuda import verdicts
from jax_attn._backends.cuda.plan import find_launches
from jax_attn._backends.cuda.verdicts import Outcome, Verdict
from jax_attn._core.verification import comparison, key_scores
from jax_attn._core.verification.cases import SampleCase, cases_for, input_shapes
from jax_attn._core.verification.sample_specs import HostArrays, SampleSpec, sample_specs
from jax_attn._problem import Arrays, Problem, Shapes
from jax_attn._problem.kernel_use import KernelUse
from jax_attn._problem.operands import sum_to
from jax_attn._problem.passes import RankingPass

Result = TypeVar("Result")
Executable = Callable[[Arrays], Arrays]
Case = SampleCase | key_scores.KeyScoresCase

_OUT_OF_MEMORY = ("resource_exhausted", "out of memory", "out_of_memory", "can't allocate memory", "alloc_failed")
_one_at_a_time = threading.Lock()  # So that a fault is blamed on the kernel that caused it.


def check(kernel: KernelUse, gpu: jax.Device, before_launch: Callable[[], None]) -> Verdict:
    """Calls `before_launch` once everything is compiled, so that any crash after that is the kernel's fault."""
    try:
        with ThreadPoolExecutor() as pool:
            if refusal := kernel.is_cudnn and pool.submit(_refusal_at_full_size, kernel, gpu).result():
                return Verdict(kernel.name, Outcome.REFUSED, f"could not be built for this call: {refusal}")
            if isinstance(kernel.pass_, RankingPass):
                runs = pool.submit(_key_scores_runs, kernel, gpu).result()
            else:
                specs = sample_specs(kernel)
                work = [(pool.submit(_compile_sample, spec, gpu), pool.submit(_cases, spec)) for spec in specs]
                runs = [(executable.result(), case) for executable, cases in work for case in cases.result()]
        with _one_at_a_time:
            _in_background(_wait_for_queued_work, gpu).result()  # Or the user's own work would look like a hang.
            before_launch()
            return _verdict_in_time(kernel, gpu, runs)
    except Exception as error:
        return Verdict(kernel.name, Outcome.UNCHECKED, f"could not be checked: {_summarise(error)}")


def is_out_of_memory(error: Exception) -> bool:
    """XLA, CUDA and PyTorch share no error type for this, so only the message can tell."""
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)


def is_context_broken(gpu: jax.Device) -> bool:
    """After an illegal access or instruction, CUDA fails all further work of the process."""
    return _in_background(_wait_for_queued_work, gpu).exception() is not None


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    """Overrides process-wide JAX settings, which reach a new thread too. The samples hold NaN on purpose."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False), jax.transfer_guard("allow"):
        yield


def _compile(function: Executable, shapes: Shapes, gpu: jax.Device) -> tuple[Executable, list[str]]:
    """Returns the executable, and the digests of our kernels in it."""
    on_gpu = jax.sharding.make_single_device_sharding(gpu)
    avals = {operand: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_gpu) for operand, x in shapes.items()}
    traced = jax.jit(function).trace(avals)
    digests = [launch.kernel.digest for launch in find_launches(traced.jaxpr)]
    return traced.lower().compile(comparison.ALWAYS_CAPTURE), digests


@_default_settings()
def _refusal_at_full_size(kernel: KernelUse, gpu: jax.Device) -> str | None:
    """Returns why cuDNN cannot be built for the call, if so. It may have a plan for a sample's shapes and not these."""
    try:
        _compile(functools.partial(kernel.run, replace(kernel.problem, gate=None)), kernel.inputs, gpu)
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            raise
        return _summarise(error)
    return None


@_default_settings()
def _compile_sample(spec: SampleSpec, gpu: jax.Device) -> Executable:
    problem, shapes = input_shapes(spec)
    executable, digests = _compile(functools.partial(_run_kernel, spec.kernel, problem), shapes, gpu)
    if not spec.kernel.is_cudnn and spec.kernel.digest not in digests:
        raise RuntimeError(f"its sample with {spec.scenario.value} selects another kernel")
    return executable


@_default_settings()
def _key_scores_runs(kernel: KernelUse, gpu: jax.Device) -> list[tuple[Executable, Case]]:
    cases = key_scores.cases_for(kernel)
    executable, digests = _compile(functools.partial(kernel.run, cases[0].problem), cases[0].inputs, gpu)
    if digests != [kernel.digest]:
        raise RuntimeError("its sample selects another kernel")
    return [(executable, case) for case in cases]


def _run_kernel(kernel: KernelUse, problem: Problem, arrays: Arrays) -> Arrays:
    results = kernel.run(problem, arrays)
    # A kernel may leave the gradient of a shared operand unsummed.
    shapes = {x: (arrays[x.wrt] if x.gradient_of else results[x]).shape for x in kernel.pass_.results(problem.config)}
    return {result: sum_to(results[result], shape) for result, shape in shapes.items()}


_cases = _default_settings()(cases_for)


@_default_settings()
def _wait_for_queued_work(gpu: jax.Device) -> None:
    """A GPU runs programs in order, and every transfer from it fails once its context is broken."""
    np.asarray(_increment(jax.device_put(np.int32(0), gpu)))


_increment = jax.jit(lambda x: x + 1)


def _verdict_in_time(kernel: KernelUse, gpu: jax.Device, runs: list[tuple[Executable, Case]]) -> Verdict:
    deviations = []
    for executable, case in runs:
        running = _in_background(_run, executable, case, gpu)
        try:
            error = running.exception(timeout=verdicts.HANG_SECONDS)
        except TimeoutError:
            return Verdict(
                kernel.name, Outcome.CRASHED, f"hung: a small input took over {verdicts.HANG_SECONDS} seconds"
            )
        if isinstance(error, jax.errors.JaxRuntimeError) and not is_out_of_memory(error):
            if is_context_broken(gpu):
                return Verdict(kernel.name, Outcome.CRASHED, f"broke the CUDA context: {_summarise(error)}")
            return Verdict(kernel.name, Outcome.REFUSED, f"could not be launched: {_summarise(error)}")

        deviations.append(deviation := case.deviation_of(running.result()))
        if deviation.is_wrong:
            where = f"on a sample with {case.description}"
            return Verdict(kernel.name, Outcome.WRONG, f"gave wrong results: {deviation}, {where}")
    return Verdict(kernel.name, Outcome.PASSED, f"passed: {max(deviations, key=comparison.Deviation.severity)}")


@_default_settings()
def _run(executable: Executable, case: Case, gpu: jax.Device) -> HostArrays:
    return jax.device_get(executable(jax.device_put(case.inputs, gpu)))


def _in_background(function: Callable[..., Result], *arguments: object) -> Future[Result]:
    """Runs it on a daemon thread. Python would wait for an executor's thread at exit, and this one may never end."""
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="jax_attn verification", daemon=True).start()
    return future


def _summarise(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
