"""Compare every implementation that this machine can run with the reference. Exit with 1 on a mismatch."""

import argparse
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_attn._backends.cuda import nvrtc
from jax_attn._core import choice
from jax_attn._core.verification import comparison, reference
from jax_attn._extension import native
from jax_attn._nn.attention_fn import matmul_precision
from jax_attn._problem import Arrays, Layout
from jax_attn._problem.derivatives import T_OUTPUT
from jax_attn._problem.operands import INPUTS, OUTPUT
from jax_attn._problem.scores import BIAS
from jax_attn._problem.softmax import MAX_LOGIT, SINKS
from jax_attn._problem.sparse import ENTRY_WEIGHTS
from jax_attn._tools import machine
from jax_attn._tools.cli.calls import PagedCall, SampleCall, SparseCall, reasons_in
from jax_attn._tools.cli.flags import CommandError, start_jax

# Lengths span several tiles and end in a partial one. Each dtype, layout, option and kernel has a call.
_call = functools.partial(SampleCall, batch=2, query_length=300, heads=2)
_time_major = functools.partial(_call, layout=Layout.TIME_MAJOR)
CALLS = (
    _call(head_dim=128, options=("causal",)),
    _time_major(head_dim=192, value_head_dim=128, key_heads=1, options=("causal", "lengths", "reproducible")),
    _call(head_dim=64, key_length=410, heads=4, dtype="float16", options=("mask", "bias", "soft-cap", "sinks")),
    _call(head_dim=40, dtype="float32", options=("window", "segments", "alibi", "dropout", "traced-scale")),
    _call(head_dim=64, options=("positions", "traced-window", "max-logit", "no-precise-gradients", "shared-keys")),
    _call(head_dim=64, options=("relative-bias", "prefix-mask"), layout=Layout.HEADS_FIRST),
    _call(query_length=1, key_length=2500, heads=4, key_heads=1, options=("causal", "offset")),
    _call(head_dim=32, dtype="float32", precision="highest", options=("causal",)),
    _call(batch=9, query_length=11, head_dim=24, options=("causal", "lengths")),
    PagedCall(batch=3, query_length=90, key_length=700, heads=4, key_heads=2),
    SparseCall(
        batch=2, query_length=9, key_length=200, key_heads=1, head_dim=64, indices=25, block_size=3, return_weights=True
    ),
)
_WITH_TANGENTS = CALLS[2:4]
NamedArrays = dict[str, jax.Array]  # Keyed by the name of the argument.


class _Subject(NamedTuple):
    implementation: str
    platform: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--implementation", choices=choice.BACKENDS, help="check only this one")
    parser.add_argument("--quick", action="store_true", help="only the first call: causal, in bfloat16, with D=128")


def run(flags: argparse.Namespace) -> int:
    start_jax()
    platforms = machine.devices()
    names = [flags.implementation] if flags.implementation else choice.BACKENDS
    subjects = [_Subject(name, on) for on in platforms for name in names if choice.platform_of(name) in (None, on)]
    if not subjects:
        raise CommandError(
            f"--implementation {flags.implementation} cannot run on {' or '.join(platforms)}, and JAX has no other "
            "device. `python -m jax_attn info` says why."
        )
    verdicts: list[bool | None] = []
    if "cuda" in platforms and (reason := nvrtc.unavailable()):
        print(f"FAILED: {reason}")
        verdicts.append(False)

    # Compiling takes nearly all the time, so it goes on in other threads. Kernels run in this one.
    with ThreadPoolExecutor(machine.cores()) as pool:
        work = [
            (call, pool.submit(_reference, call), [pool.submit(_compile, call, subject) for subject in subjects])
            for call in CALLS[: 1 if flags.quick else None]
        ]
        for call, expected, programs in work:
            print(call)
            for subject, program in zip(subjects, programs, strict=True):
                for name, verdict, text in _compare(call, subject, program, *expected.result()):
                    print(f"  {name:22}{text}", flush=True)
                    verdicts.append(verdict)
    print(f"\n{verdicts.count(True)} passed, {verdicts.count(False)} failed, {verdicts.count(None)} skipped")
    return int(False in verdicts or True not in verdicts)


def _compare(
    call: SampleCall,
    subject: _Subject,
    program: Future[Callable[[NamedArrays], Arrays]],
    inputs: NamedArrays,
    expected: Arrays,
) -> Iterator[tuple[str, bool | None, str]]:
    """Yields a label, whether it passed (None if skipped) and a message, for each build of the subject's kernels."""
    for variant in native.cpu.runnable_variants() if subject.implementation == "cpu" else [""]:
        name = f"{subject.implementation} ({variant or subject.platform})"
        native.cpu.prefer_variant(variant)
        try:
            runs = jax.device_get(comparison.results_to_check(functools.partial(program.result(), inputs)))
        except NotImplementedError as refusal:
            yield name, None, f"skipped: {refusal}"
        except Exception as error:
            yield name, False, f"FAILED: {type(error).__name__}: {error}"
        else:
            arithmetic = (call.dtype, subject.platform, call.precision == "highest")
            deviations = [comparison.worst_deviation(got, expected, *arithmetic) for got in runs]
            worst = max(deviations, key=comparison.Deviation.severity)
            if worst is not deviations[0]:
                worst = worst._replace(result=f"{worst.result} of a graph's replay")
            yield name, not worst.is_wrong, f"{'MISMATCH' if worst.is_wrong else 'ok'}: {worst}"
        finally:
            native.cpu.prefer_variant("")


def _inputs(call: SampleCall) -> NamedArrays:
    """The call's arrays, and the output's cotangent."""
    arrays = {name: x for name, x in call.arguments().items() if isinstance(x, jax.Array)}
    value_dim = call.value_head_dim or call.head_dim
    return arrays | {"d_output": call.random_tensor(7, call.query_length, call.heads, value_dim)}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _both_passes(call: SampleCall, implementation: str, inputs: NamedArrays) -> Arrays:
    fixed = {**call.arguments(), **inputs, "implementation": implementation}
    d_output = fixed.pop("d_output")
    if isinstance(call, PagedCall):
        return {OUTPUT: jax.tree.leaves(call.function(**fixed))[0]}
    # The scale is not varied: its gradient is one sum that may cancel, so its relative error means nothing.
    varied = {each: fixed.pop(each.name) for each in (*INPUTS, BIAS, SINKS) if each.name in fixed}

    def attention(varied: Arrays) -> tuple[jax.Array, Arrays]:
        arguments: dict[str, Any] = fixed | {operand.name: x for operand, x in varied.items()}
        found = call.function(**arguments)
        second = ENTRY_WEIGHTS if isinstance(call, SparseCall) else MAX_LOGIT
        return (found[0], {second: found[1]}) if isinstance(found, tuple) else (found, {})

    output, pull_back, more = jax.vjp(attention, varied, has_aux=True)
    if call in _WITH_TANGENTS and implementation != "cudnn":
        more[T_OUTPUT] = jax.jvp(attention, (varied,), (jax.tree.map(jnp.flip, varied),), has_aux=True)[1]
    return {OUTPUT: output} | more | {operand.gradient: x for operand, x in pull_back(d_output)[0].items()}


def _reference(call: SampleCall) -> tuple[NamedArrays, Arrays]:
    """The inputs, and their expected results."""
    with jax.default_device(reference.device()):
        inputs = jax.device_get(jax.jit(_inputs, static_argnums=0)(call))
    return inputs, reference.in_float64(functools.partial(_both_passes, call, reference.IMPLEMENTATION), inputs)


def _compile(call: SampleCall, subject: _Subject) -> Callable[[NamedArrays], Arrays]:
    """Raises NotImplementedError, with the reasons alone, if the subject does not claim to serve the call."""
    on_device = jax.sharding.make_single_device_sharding(machine.devices()[subject.platform][0])
    shapes = jax.tree.map(lambda x: x.update(sharding=on_device), jax.eval_shape(functools.partial(_inputs, call)))
    options: Any = comparison.ALWAYS_CAPTURE if subject.platform == "cuda" else None
    try:
        with matmul_precision(call.precision):
            compiled = _both_passes.lower(call, subject.implementation, shapes).compile(options)
    except Exception as error:
        # Some releases of cuDNN find no plan for a call that is within their limits. That is no fault of this library.
        cudnn_has_no_plan = subject.implementation == "cudnn" and isinstance(error, jax.errors.JaxRuntimeError)
        if isinstance(error, NotImplementedError) or cudnn_has_no_plan:
            raise NotImplementedError(reasons_in(error)) from None
        raise
    return lambda inputs: compiled(jax.device_put(inputs, on_device))
