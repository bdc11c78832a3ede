"""What a call would run, and why."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jax_attn._api import arguments, checks
from jax_attn._backends import cudnn
from jax_attn._core import choice, passes
from jax_attn._problem.problem import Config, Operands, Problem
from jax_attn._sharding.layout import Layout, splits_in


@dataclass(frozen=True)
class Explanation:
    """The answer of `explain`; made to be printed."""

    implementation: str | None  # What would run; None if the implementation that was named cannot.
    target: str  # What the call would be compiled for.
    details: tuple[str, ...]  # Its kernels, tiles and shared memory, worded for people.
    passed_over: dict[str, str]  # Each other implementation, with the reason.

    def __str__(self) -> str:
        lines = [f"{self.implementation or 'nothing'} would run on {self.target}"]
        lines += [f"  {line}" for line in self.details]
        lines += ["passed over", *(f"  {name}: {reason}" for name, reason in self.passed_over.items())]
        return "\n".join(lines)

    __repr__ = __str__


def explain(query: Any, key: Any, value: Any, *args: Any, arch: str | None = None, **options: Any) -> Explanation:
    """Says which implementation `dot_product_attention` would use, how, and why not the others. Nothing is compiled.

    Args:
        query, key, value, *args, **options: those of `dot_product_attention`. Any array may be a
            `jax.ShapeDtypeStruct`. If the query is sharded, the answer is for one device's share.
        arch: a GPU to ask about, such as "sm_86", present or not. By default, JAX's default device.
    """
    checks.flag("return_residual", options.pop("return_residual", False))
    leaves, tree = jax.tree.flatten(((query, key, value, *args), options))
    abstract = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    answers = []

    def trace(tracers: dict[int, jax.Array]) -> None:
        positional, named = jax.tree.unflatten(tree, [tracers.get(at, leaf) for at, leaf in enumerate(leaves)])
        config, operands, _ = arguments.prepare(*positional, **named)
        config = replace(config, arch=arch or config.arch)
        platform = "cuda" if config.arch else _default_platform()
        share = _one_share(config, operands, {"query": query, "key": key})
        answers.append(_explain(Problem.of(config, choice.target_of(platform, config), share)))

    jax.eval_shape(trace, abstract)
    return answers[0]


def _one_share(config: Config, operands: Operands, given: dict[str, Any]) -> Operands:
    """The types of one device's operands, going by the shardings of the query and the key as they were `given`."""
    arrays = {name: x for name, x in operands._asdict().items() if x is not None}
    mesh: dict[Any, int] = {}
    splits = []
    for name, x in given.items():
        sharding = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
        spec = []
        if isinstance(sharding, jax.NamedSharding):
            mesh |= sharding.mesh.shape
            spec = list(sharding.spec)
        spec += [None] * (np.ndim(x) - len(spec))
        first = int(config.time_major)
        spec[first:first] = [None] * (arrays[name].ndim - len(spec))  # The batch axes that were left out.
        splits.append(splits_in(spec, name, config, len(spec)))
    return passes.operands_in(Layout.following(config, arrays, splits[0], splits[1], mesh).share_of(arrays))


def _default_platform() -> str:
    device = jax.local_devices()[0]
    return "cuda" if "cuda" in device.client.platform_version.lower() else device.platform


def _explain(problem: Problem) -> Explanation:
    asked = problem.config.implementation
    chosen, refused = choice.consider(problem)
    details = choice.IMPLEMENTATIONS[chosen].describe(problem) if chosen else []
    if asked == "cudnn":
        reasons = cudnn.refusals(problem.config, problem.shapes)
        reasons += [] if problem.target.platform == "cuda" else ["it needs a CUDA device"]
        if reasons:
            refused["cudnn"] = "; ".join(reasons)
        else:
            chosen, details = "cudnn", ["handed on to `jax.nn`, which has limits of its own"]

    not_preferred = f"`implementation={asked!r}` was asked for" if asked else f"{chosen} is preferred"
    passed_over = {name: choice.refusal(name, problem) or not_preferred for name in choice.IMPLEMENTATIONS}
    passed_over["cudnn"] = refused.get("cudnn", "it runs only when asked for by name")
    passed_over.pop(chosen or "", None)
    return Explanation(chosen, str(problem.target), tuple(details), passed_over)
