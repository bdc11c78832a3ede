"""The gate that each GPU kernel passes before it serves: its stored verdict, or else a check."""

import functools
import math
import threading
import time
from collections import defaultdict

import jax

from jax_attn._backends.cuda import nvrtc, verdicts
from jax_attn._backends.cuda.verdicts import Outcome, Verdict, VerdictStore
from jax_attn._core import choice
from jax_attn._core.fallback import Veto
from jax_attn._core.verification.check import check
from jax_attn._problem import Config, Target
from jax_attn._problem.kernel_use import Gate, KernelUse

_known: dict[tuple[str, str], Verdict] = {}  # The verdicts that this process has used, by machine and digest.
_checking: dict[str, threading.Lock] = defaultdict(threading.Lock)  # By digest.


def why_unchecked(target: Target) -> str | None:
    """Returns why kernels for this CUDA target run without a check, or None if they are checked."""
    if not verdicts.is_enabled():
        return "JAX_ATTN_VERIFY is 0"
    if verdicts.gpu_to_verify_on(target.capability) is None:
        return f"this process has no sm_{target.capability} GPU to run them on"
    return None


def gate_for(target: Target, config: Config) -> Gate | None:
    if target.platform != "cuda" or why_unchecked(target) or config.watcher:  # `tune` never runs what it watches.
        return None
    return functools.partial(_admit, verdicts.gpu_to_verify_on(target.capability), config.is_lowered_by_xla)


def gate_for_tuning(target: Target) -> Gate | None:
    """`tune` checks its candidates itself. This gate only keeps it from a kernel that is known to hang or crash."""
    if target.platform != "cuda" or why_unchecked(target):
        return None
    gpu = verdicts.gpu_to_verify_on(target.capability)

    def gate(kernel: KernelUse) -> None:
        if (verdict := known_verdict(gpu, kernel.digest)) and verdict.outcome is Outcome.CRASHED:
            raise RuntimeError(f"when it was verified, {verdict}")

    return gate


def known_verdict(gpu: jax.Device, digest: str) -> Verdict | None:
    """Returns the verdict that this process has reached, or else a stored one that is final."""
    store = VerdictStore(gpu)
    if (store.machine, digest) in _known:
        return _known[store.machine, digest]
    stored = store.load(digest)
    return stored if stored and stored.is_final else None


def _admit(gpu: jax.Device, is_lowered_by_xla: bool, kernel: KernelUse) -> None:
    store = VerdictStore(gpu)
    with _checking[kernel.digest]:
        earlier = known_verdict(gpu, kernel.digest) or _await_other_process(kernel, store)
        verdict = _known[store.machine, kernel.digest] = earlier or _check_and_store(kernel, gpu, store)
    if verdict.outcome is Outcome.PASSED:
        return
    if is_lowered_by_xla:
        # The persistent cache has its key already. A later process that found this program there would run it with no
        # check and no warning. JAX has no way to keep one program out, so this process stores no more.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
    if verdict.outcome is Outcome.CRASHED and not earlier:
        raise RuntimeError(
            f"jax_attn checked a kernel before its first use, and {verdict}. This process cannot go on using the GPU. "
            "The verdict is stored, so start it again: calls that name no `implementation` will then fall back by "
            f"themselves, unless the job has several processes.\n{_bug_report(store, kernel)}"
        )
    if verdict.is_veto:
        raise Veto(verdict, _bug_report(store, kernel))
    choice.warn_once(
        f"jax_attn runs a kernel unverified: {verdict}. Run `python -m jax_attn check` to test this machine, or set "
        "JAX_ATTN_VERIFY=0 to go without checks.",
        subject=verdict.detail,
    )


def _await_other_process(kernel: KernelUse, store: VerdictStore) -> Verdict | None:
    """Waits for another process that is checking the kernel. If no verdict comes, the kernel has killed it."""
    deadline = time.monotonic() + 1.5 * verdicts.HANG_SECONDS
    while (stored := store.load(kernel.digest)) and stored.outcome is Outcome.RUNNING:
        if time.monotonic() > deadline:
            verdict = Verdict(kernel.name, Outcome.CRASHED, "ended the process that was checking it")
            store.store(kernel.digest, verdict)
            return verdict
        time.sleep(0.1)
    return stored if stored and stored.is_final else None


def _check_and_store(kernel: KernelUse, gpu: jax.Device, store: VerdictStore) -> Verdict:
    running = Verdict(kernel.name, Outcome.RUNNING, "is being checked, or has ended the process that was at it")
    verdict = Verdict(kernel.name, Outcome.UNCHECKED, "was interrupted in its check")  # As by Ctrl-C or a preemption.
    try:
        verdict = check(kernel, gpu, before_launch=functools.partial(store.store, kernel.digest, running))
    finally:
        store.store(kernel.digest, verdict)
    return verdict


def _bug_report(store: VerdictStore, kernel: KernelUse) -> str:
    compiler = "" if kernel.is_cudnn else f", NVRTC {nvrtc.version_text()}"
    advice = "" if kernel.is_cudnn or not (faults := nvrtc.known_faults()) else f" {faults}"
    return (
        f"Please report this, with the output of `python -m jax_attn info`: {store.machine}{compiler}; "
        f"kernel {kernel.digest[:16]}; {kernel.problem.tuning_key}.{advice} To have the kernel checked again, delete "
        f"{store.path_of(kernel.digest)} in the kernel cache."
    )
