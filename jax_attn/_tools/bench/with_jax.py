"""The contenders that are JAX functions: ours, `jax.nn`'s and tokamax's."""

import functools
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.attention import dot_product_attention
from jax_attn._api.defaults import Name
from jax_attn._core.verification import comparison
from jax_attn._tools.bench import derivatives, serving, training
from jax_attn._tools.bench.case import Case
from jax_attn._tools.bench.inputs import Inputs, noise, relative_bias_of, shared_bias_of
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import Trial
from jax_attn._tools.explain import explain


@dataclass(frozen=True)
class Ours:
    implementation: Name | None

    def masking(self, case: Case) -> dict[str, Any]:
        """The arguments that state the case's mask in the contender's best way. Arrays among them are traced."""
        if case.as_function:
            return {"documents": case.documents()}
        if case.mask == "packed":
            return {"is_causal": True, "query_segment_ids": case.documents()}
        return _masking_of_jax_nn(case) | ({"is_causal": False} if case.mask == "packed-dense" else {})

    def attend(self, case: Case, *arrays: Array, **masking: Any) -> Array:
        return dot_product_attention(*arrays, **self._options(case, **masking))

    def note(self, case: Case, *arrays: Any, **masking: Any) -> str:
        return explain(*arrays, **self._options(case, **masking)).implementation or ""

    def _options(
        self, case: Case, documents: Any = None, table: Any = None, buckets: Any = None, **options: Any
    ) -> Any:
        if case.as_function:
            options["mask_mod"] = functools.partial(case.mask_mod, jnp.asarray(documents))
        if case.relative_bias:
            biases = functools.partial(case.relative_biases, jnp.asarray(table), jnp.asarray(buckets))
            options["score_mod"] = lambda score, batch, *places: score + biases(*places)
        return options | {"time_major": case.time_major, "implementation": self.implementation}


@dataclass(frozen=True)
class Peer:
    """A function with the arguments of `jax.nn.dot_product_attention`."""

    function: Callable[..., Array]
    takes_sharding: bool = False
    takes_soft_cap: bool = False

    def masking(self, case: Case) -> dict[str, Any]:
        if case.soft_cap and not self.takes_soft_cap:
            raise NotImplementedError("it has no soft cap")
        return _masking_of_jax_nn(case)

    def attend(self, case: Case, *arrays: Array, **masking: Any) -> Array:
        if case.relative_bias:
            places = jnp.indices((1, case.heads, case.queries, case.keys), sparse=True)[1:]
            masking["bias"] = case.relative_biases(masking.pop("table"), masking.pop("buckets"), *places).astype(
                case.dtype
            )
        if self.takes_sharding and case.task == "training step":
            masking["q_sharding"] = training.head_sharding(case)
        if case.time_major:
            return self.function(*(x.swapaxes(0, 1) for x in arrays), **masking).swapaxes(0, 1)
        return self.function(*arrays, **masking)

    def note(self, case: Case, *arrays: Any, **masking: Any) -> str:
        return ""


def jax_nn(implementation: str) -> Peer:
    return Peer(functools.partial(jax.nn.dot_product_attention, implementation=implementation))


def tokamax() -> Peer:
    return Peer(importlib.import_module("tokamax").dot_product_attention, takes_sharding=True, takes_soft_cap=True)


def _masking_of_jax_nn(case: Case) -> dict[str, Any]:
    queries, keys = case.lengths()
    masking: dict[str, Any] = {"is_causal": case.causal} | ({"logits_soft_cap": case.soft_cap} if case.soft_cap else {})
    if case.relative_bias:
        masking |= relative_bias_of(case)
    if case.shared_bias:
        masking["bias"] = shared_bias_of(case)
    if case.as_function:
        return masking | {"is_causal": False, "mask": case.visible()[None, None]}
    match case.mask:
        case "padding":
            masking |= {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
        case "part-filled" | "uneven":
            masking["key_value_seq_lengths"] = keys
        case "window":
            masking["local_window_size"] = (case.span - 1, 0)
        case "packed" | "packed-dense":
            masking["mask"] = case.visible()[None, None]
    return masking


def prepare(contender: Ours | Peer, inputs: Inputs) -> Trial:
    case = inputs.case
    if case.page_size or case.layers:
        if isinstance(contender, Peer):
            raise NotImplementedError("it has no such cache")
        return serving.prepare(contender.implementation, inputs)
    masking = contender.masking(case)
    traced = {name: x for name, x in masking.items() if isinstance(x, np.ndarray)}
    shapes = [(b, a, *rest) if case.time_major else (a, b, *rest) for a, b, *rest in inputs.shapes.values()]
    types = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in shapes]

    def attend(traced: dict[str, Array], *arrays: Array) -> Array:
        return contender.attend(case, *arrays, **masking | traced)

    if case.task == "training step":
        compiled, check = training.compile_step(inputs, functools.partial(attend, {}))
    else:
        compiled, check = _compile_attention(inputs, attend, traced, types)
    memory = compiled.memory_analysis()
    note = contender.note(case, *types[:3], **masking)
    return Trial(check, memory and memory.temp_size_in_bytes, memory and memory.output_size_in_bytes, note)


def _compile_attention(
    inputs: Inputs, attend: Callable[..., Array], traced: dict[str, Any], types: list[jax.ShapeDtypeStruct]
) -> tuple[Any, Callable[[], tuple[float, Work]]]:
    def passes(traced: dict[str, Array], query: Array, key: Array, value: Array, *more: Any) -> list[Array]:
        d_output, direction = more[:1], more[1:]
        if direction:
            function = functools.partial(attend, traced)
            return derivatives.results_of(inputs.case.task, function, (query, key, value), direction, *d_output)
        if not d_output:
            return [attend(traced, query, key, value)]
        learned = {name: x for name, x in traced.items() if name in ("table", "bias")}
        output, pull_back = jax.vjp(lambda *arrays: attend(traced | arrays[3], *arrays[:3]), query, key, value, learned)
        return jax.tree.leaves([output, pull_back(*d_output)])

    count = 3 if inputs.case.task == "forward" else len(types)
    compiled = jax.jit(passes).lower(traced, *types[:count]).compile()

    def check() -> tuple[float, Work]:
        on_device = jax.device_put(traced)

        def arguments(cotangent: str, copy: int = 0) -> list[Any]:
            names = [cotangent if name == "d_output" else name for name in inputs.shapes][:count]
            return [on_device, *(inputs.placed(_place, name, copy) for name in names)]

        runs = jax.device_get(comparison.results_to_check(lambda: compiled(*arguments("probe"))))
        error = max(map(inputs.error_of, runs))
        turns = itertools.cycle([arguments("d_output", copy) for copy in range(inputs.copies)])
        return error, Work(lambda: compiled(*next(turns)), _wait)

    return compiled, check


def _place(array: np.ndarray) -> Array:
    return jax.device_put(array).block_until_ready()


def _wait(results: list[Array]) -> None:
    results[0].block_until_ready()  # They are ready together, and `jax.block_until_ready` costs microseconds.


def matrix_product(size: int, dtype: str) -> Work:
    a, b = (_place(noise(seed, (size, size), dtype)) for seed in range(2))
    return Work(lambda: jnp.matmul(a, b), jax.block_until_ready)


def copy(size: int) -> Work:
    """In place, since a CPU would otherwise be timed on faulting in fresh pages."""
    negate = jax.jit(jnp.negative, donate_argnums=0)
    held = [negate(jnp.array(noise(0, (size // 4,), "float32")))]

    def start() -> list[Array]:
        held[0] = negate(held[0])
        return held

    return Work(start, _wait)
