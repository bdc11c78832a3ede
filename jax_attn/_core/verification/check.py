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
from jax_attn._core.verification import comparison
from jax_attn._core.verification.cases import SampleCase, cases_for, input_types
from jax_attn._core.verification.sample_calls import SampleSizes, sample_sizes
from jax_attn._core.verification.sample_masks import HostArrays
from jax_attn._problem.kernel_use import KernelUse
from jax_attn._problem.operands import Arrays, Shapes, sum_to
from jax_attn._problem.problem import Problem

Result = TypeVar("Result")
Program = Callable[[Arrays], Arrays]

_OUT_OF_MEMORY = ("resource_exhausted", "out of memory", "out_of_memory", "can't allocate memory", "alloc_failed")
_one_at_a_time = threading.Lock()  # So that a fault is blamed on the kernel that caused it.


def check(use: KernelUse, gpu: jax.Device, before_launch: Callable[[], None]) -> Verdict:
    """`before_launch` is called once nothing but the kernel stands between it and the verdict."""
    try:
        with ThreadPoolExecutor() as pool:
            if refusal := use.is_cudnn and pool.submit(_refusal_at_full_size, use, gpu).result():
                return Verdict(use.name, Outcome.REFUSED, f"could not be built for this call: {refusal}")
            work = [(pool.submit(_compiled, sizes, gpu), pool.submit(_cases, sizes)) for sizes in sample_sizes(use)]
            runs = [(program.result(), case) for program, cases in work for case in cases.result()]
        with _one_at_a_time:
            _in_background(_wait_for_queued_work, gpu).result()  # Or the user's own work would look like a hang.
            before_launch()
            return _verdict_in_time(use, gpu, runs)
    except Exception as error:
        return Verdict(use.name, Outcome.UNCHECKED, f"could not be checked: {_in_short(error)}")


def is_out_of_memory(error: Exception) -> bool:
    """Each library has a type and words of its own for it."""
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)


def is_context_broken(gpu: jax.Device) -> bool:
    """After an illegal access or instruction, CUDA fails all further work of the process."""
    return _in_background(_wait_for_queued_work, gpu).exception() is not None


@contextlib.contextmanager
def _plain_settings() -> Iterator[None]:
    """Those that a user has made for the whole process reach a new thread too. The samples hold NaN on purpose."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False), jax.transfer_guard("allow"):
        yield


def _compile(function: Program, types: Shapes, gpu: jax.Device) -> tuple[Program, list[str]]:
    """The program, and the digests of our kernels in it."""
    on_gpu = jax.sharding.make_single_device_sharding(gpu)
    traced = jax.jit(function).trace(
        {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_gpu) for name, x in types.items()}
    )
    digests = [launch.kernel.digest for launch in find_launches(traced.jaxpr)]
    return traced.lower().compile(comparison.ALWAYS_CAPTURE), digests


@_plain_settings()
def _refusal_at_full_size(use: KernelUse, gpu: jax.Device) -> str | None:
    """cuDNN may have a plan for a sample's shapes, and none for the call's."""
    try:
        _compile(functools.partial(use.run, replace(use.problem, gate=None)), use.inputs, gpu)
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            raise
        return _in_short(error)
    return None


@_plain_settings()
def _compiled(sizes: SampleSizes, gpu: jax.Device) -> Program:
    problem, types = input_types(sizes)
    program, digests = _compile(functools.partial(_results, sizes.use, problem), types, gpu)
    if not sizes.use.is_cudnn and digests != [sizes.use.digest]:
        raise RuntimeError(f"its sample with {sizes.purpose.value} selects another kernel")
    return program


def _results(use: KernelUse, problem: Problem, arrays: Arrays) -> Arrays:
    found = use.run(problem, arrays)
    # A shared operand's gradient may be unsummed.
    shapes = {name.gradient: x.shape for name, x in problem.shapes.items()}
    return {
        name: sum_to(found[name], shapes.get(name, found[name].shape)) for name in use.pass_.results(problem.config)
    }


_cases = _plain_settings()(cases_for)


@_plain_settings()
def _wait_for_queued_work(gpu: jax.Device) -> None:
    """A GPU runs programs in order, and every transfer from it fails once its context is broken."""
    np.asarray(_increment(jax.device_put(np.int32(0), gpu)))


_increment = jax.jit(lambda x: x + 1)


def _verdict_in_time(use: KernelUse, gpu: jax.Device, runs: list[tuple[Program, SampleCase]]) -> Verdict:
    deviations = []
    for program, case in runs:
        running = _in_background(_run, program, case, gpu)
        try:
            error = running.exception(timeout=verdicts.HANG_SECONDS)
        except TimeoutError:
            return Verdict(use.name, Outcome.CRASHED, f"hung: a small input took over {verdicts.HANG_SECONDS} seconds")
        if isinstance(error, jax.errors.JaxRuntimeError) and not is_out_of_memory(error):
            if is_context_broken(gpu):
                return Verdict(use.name, Outcome.CRASHED, f"broke the CUDA context: {_in_short(error)}")
            return Verdict(use.name, Outcome.REFUSED, f"could not be launched: {_in_short(error)}")

        deviations.append(deviation := case.deviation_of(running.result()))
        if deviation.is_wrong:
            where = f"on a sample with {case.sample.sizes.purpose.value}"
            return Verdict(use.name, Outcome.WRONG, f"gave wrong results: {deviation}, {where}")
    return Verdict(use.name, Outcome.PASSED, f"passed: {max(deviations, key=comparison.Deviation.severity)}")


@_plain_settings()
def _run(program: Program, case: SampleCase, gpu: jax.Device) -> HostArrays:
    return jax.device_get(program(jax.device_put(case.inputs, gpu)))


def _in_background(function: Callable[..., Result], *arguments: object) -> Future[Result]:
    """On a daemon thread. Python would wait for an executor's thread at exit, and this one may never end."""
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="jax_attn verification", daemon=True).start()
    return future


def _in_short(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
