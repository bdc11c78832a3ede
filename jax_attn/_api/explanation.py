"""What a call would run, and why."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np

from jax_attn._api.arguments import PreparedCall
from jax_attn._api.costs import costs_of, describe_costs
from jax_attn._backends.backend import Backend
from jax_attn._core import choice, ranking, shared_keys, tuned, tuning_file
from jax_attn._core.sharding.partition_plan import PartitionPlan, Splits, leading_operands, splits_in
from jax_attn._core.tuned import KernelChoice
from jax_attn._core.verification.status import pass_status
from jax_attn._mods.options import Mod
from jax_attn._problem import Arrays, Config, Operand, Pass, Problem, Shapes
from jax_attn._problem.cost import PassCost
from jax_attn._problem.masks import DENSE_MASK
from jax_attn._problem.operands import INPUTS
from jax_attn._problem.passes import BACKWARD, FORWARD, TANGENT
from jax_attn._problem.ranking import TopKeys
from jax_attn._problem.scores import BIAS
from jax_attn._problem.storage import Storage

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Explanation:
    """What `jax_attn.explain` returns. Printing it gives a readable report.

    Attributes:
        implementation: The implementation that would run the forward pass. None if the call names an implementation
            that does not support it.
        target: The platform and architecture that the call would be compiled for.
        details: Lines of text about the kernels: their tile sizes and shared memory, whether they are tuned, and
            whether they have been verified on this GPU. The last lines give the `costs`.
        passed_over: For each other implementation, the reason why it is not used.
        costs: The FLOPs and bytes of the `"forward"` pass and, if the call can be differentiated, of the `"backward"`
            pass. It is empty if a size is symbolic, and for `top_keys`.
    """

    implementation: str | None
    target: str
    details: tuple[str, ...]
    passed_over: dict[str, str]
    costs: dict[str, PassCost]

    def __str__(self) -> str:
        lines = [f"{self.implementation or 'nothing'} would run on {self.target}"]
        lines += [f"  {line}" for line in self.details]
        lines += ["passed over", *(f"  {name}: {reason}" for name, reason in self.passed_over.items())]
        return "\n".join(lines)

    __repr__ = __str__


def explain_call(
    prepare: Callable[..., PreparedCall], args: Sequence[object], options: Mapping[str, object], arch: str | None = None
) -> Explanation:
    """Explains the call that `prepare(*args, **options)` checks. Any array may be a `jax.ShapeDtypeStruct`."""
    given = {operand.name: x for operand, x in zip((*INPUTS, BIAS, DENSE_MASK), args, strict=False)} | dict(options)
    given["value"] = given["key"] if given["value"] is None else given["value"]  # Latent values lie in the keys.

    def explain(*positional: object, **named: object) -> Explanation:
        config, arrays, _ = prepare(*positional, **named)
        config = replace(config, arch=arch or config.arch)
        target = choice.target_of("cuda" if config.arch else _default_platform(), config)
        shard_config, shard_shapes = _one_shard(config, arrays, given)
        shard = Problem.create(shard_config, target, shard_shapes)
        if config.find(TopKeys):
            return _explain_ranking(shard)
        costs = costs_of(Problem.create(config, target, arrays), shard, _passes_of(config), given)
        found = _explain(shard)
        return replace(found, details=(*found.details, *describe_costs(costs, given)), costs=costs)

    return call_abstractly(explain, args, options)


def call_abstractly(function: Callable[..., Answer], args: Sequence[object], kwargs: Mapping[str, object]) -> Answer:
    """Calls `function` in a trace that is never run, with a tracer in place of each `jax.ShapeDtypeStruct`."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    answers = []

    def trace(tracers: dict[int, jax.Array]) -> None:
        positional, named = jax.tree.unflatten(tree, [tracers.get(at, leaf) for at, leaf in enumerate(leaves)])
        answers.append(function(*positional, **named))

    jax.eval_shape(trace, {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)})
    return answers[0]


def _one_shard(config: Config, arrays: Arrays, given: dict[str, Any]) -> tuple[Config, Shapes]:
    """Returns one device's call, going by the shardings of the arguments as they were `given`."""
    mesh: dict[Hashable, int] = {}
    arriving: dict[Operand, Splits] = {}
    for operand in leading_operands(config, arrays):
        x, spec = given[operand.name], []
        sharding = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
        if isinstance(sharding, jax.NamedSharding):
            mesh |= sharding.mesh.shape
            spec = list(sharding.spec)
        spec += [None] * (np.ndim(x) - len(spec))
        first = config.axis_of(operand, "b")
        spec[first:first] = [None] * (arrays[operand].ndim - len(spec))  # The axes that were left out.
        arriving[operand] = splits_in(spec, operand, config, len(spec))
    return PartitionPlan.create(config, arrays, arriving, mesh).one_shard(arrays)


def _default_platform() -> str:
    device = jax.local_devices()[0]
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def _passes_of(config: Config) -> tuple[Pass, ...]:
    return (FORWARD,) if config.find(Storage) else (FORWARD, BACKWARD)


def _explain(whole: Problem) -> Explanation:
    config, asked = whole.config, whole.config.implementation
    passes = _passes_of(config)
    problems = {pass_: tuned.backend_problem(whole, pass_) for pass_ in passes}
    defaults = {pass_: choice.rank(problems[pass_], pass_).best for pass_ in passes}
    statuses = {
        pass_: pass_status(whole, pass_, tuned.choose_kernel(whole, pass_, default))
        for pass_, default in defaults.items()
        if default and defaults[FORWARD]
    }
    kernels = {pass_: status.kernel for pass_, status in statuses.items() if status.kernel}
    chosen, details = (kernels[FORWARD].backend.name, _details(whole, kernels)) if FORWARD in kernels else (None, [])
    details += dict.fromkeys(line for status in statuses.values() for line in status.lines)
    problem, last = problems[FORWARD], passes[-1]
    if (default := defaults[FORWARD]) and (reason := choice.refusal(default, problems[last], last)):
        details.append(f"{default.name} has no backward pass here: {reason}")

    not_preferred = f"`implementation={asked!r}` was asked for" if asked else f"{chosen} is preferred"
    passed_over = {
        name: choice.refusal(other, problem) or ": ".join([not_preferred, *other.drawbacks(problem) * (not asked)])
        for name, other in choice.BACKENDS.items()
    }
    for name, other in tuned.backends_for(whole).items() if any(kernel.is_tuned for kernel in kernels.values()) else ():
        passed_over[name] = choice.refusal(other, problem) or f"`tune` found {chosen} faster"
    for status in statuses.values():
        passed_over |= status.vetoes
    for kernel in kernels.values() if chosen else ():
        passed_over.pop(kernel.backend.name, None)
    return Explanation(chosen, str(problem.target), tuple(details), passed_over, {})


def _explain_ranking(call: Problem) -> Explanation:
    backend, asked = ranking.best(call), call.config.implementation
    chosen, details = (backend.name, ranking.describe(call, backend)) if backend else (None, [])
    not_preferred = f"`implementation={asked!r}` was asked for" if asked else f"{chosen} is preferred"
    passed_over = {name: not_preferred for name in choice.BACKENDS if name != chosen} | ranking.refusals(call)
    return Explanation(chosen, str(call.target), tuple(details), passed_over, {})


def _of_other_derivatives(call: Problem, backend: Backend) -> list[str]:
    if not backend.highest_order:  # cuDNN leaves them to the next in line, if there is one.
        backend = choice.rank(call, TANGENT).best or backend
    if backend.highest_order == math.inf or call.config.find(Storage):
        return []
    beyond = f"{choice.unfused_derivatives(backend, call)}, if wanted: `blockwise`"
    if not backend.has_kernel_for(call, 1):
        return [beyond]
    reason = choice.refusal(backend, call, TANGENT)
    tangents = f"not on {backend.name}; {reason}" if reason else backend.describe(call, TANGENT)[0]
    return [f"tangents, if wanted: {tangents}", beyond]


def _details(call: Problem, kernels: dict[Pass, KernelChoice]) -> list[str]:
    lines = []
    for pass_, kernel in kernels.items():
        problem = replace(tuned.backend_problem(call, pass_), settings=kernel.settings)
        lines += kernel.backend.describe(problem, pass_)
    lines += _of_other_derivatives(call, kernels[FORWARD].backend)
    lines += shared_keys.describe(call.config, call.shapes)
    if winners := [f"{pass_.name} on {kernel.backend.name}" for pass_, kernel in kernels.items() if kernel.is_tuned]:
        lines.append(f"tuned for {call.target.device_kind}, in {tuning_file.path()}: {', '.join(winners)}")
    lines += [kernel.warning for kernel in kernels.values() if kernel.warning]
    programs = (line for function in call.config.find_all(Mod) for line in function.describe(call.shapes))
    return [*dict.fromkeys(lines), *programs]
