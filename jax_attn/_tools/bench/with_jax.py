"""The contenders that are JAX functions: jax_attn, `jax.nn` and tokamax."""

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
from jax_attn._api.sparse import sparse_attention
from jax_attn._api.top_keys import top_keys
from jax_attn._core.verification import comparison
from jax_attn._tools.bench import derivatives, ranking, serving, training
from jax_attn._tools.bench.case import Case
from jax_attn._tools.bench.inputs import Inputs, lists_of, noise, relative_bias_of, shared_bias_of
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import FirstRun, Trial, memory_of
from jax_attn._tools.explain import explain


@dataclass(frozen=True)
class Ours:
    implementation: Name | None

    def options(self, case: Case) -> dict[str, object]:
        """States the case's mask and bias in the contender's fastest way. The NumPy arrays among them get traced."""
        if case.chosen:
            lists = {"indices": lists_of(case), "block_size": case.block_size, "is_causal": case.causal}
            return lists | ({"value_head_dim": case.value_head_dim} if case.latent else {})
        if case.as_function:
            return {"documents": case.documents()}
        if case.mask == "packed":
            return {"is_causal": True, "query_segment_ids": case.documents()}
        return _options_of_jax_nn(case) | ({"is_causal": False} if case.mask == "packed-dense" else {})

    def __call__(self, case: Case, *arrays: Array, **options: object) -> Array:
        (query, key, value), keywords = arrays, self.keywords(case, options)
        if case.chosen:
            return sparse_attention(query, key, None if case.latent else value, **keywords)
        return dot_product_attention(query, key, value, **keywords)

    def keywords(self, case: Case, options: dict[str, Any]) -> dict[str, Any]:
        """Turns `options` into keyword arguments, with a `mask_mod` or `score_mod` in place of the arrays it reads."""
        options = options | case.layout.keywords | {"implementation": self.implementation}
        if case.as_function:
            options["mask_mod"] = functools.partial(case.mask_mod, jnp.asarray(options.pop("documents")))
        if case.relative_bias:
            table, buckets = jnp.asarray(options.pop("table")), jnp.asarray(options.pop("buckets"))
            options["score_mod"] = lambda score, batch, *indices: score + case.relative_biases(table, buckets, *indices)
        return options


@dataclass(frozen=True)
class Peer:
    """A function with the arguments of `jax.nn.dot_product_attention`."""

    function: Callable[..., Array]
    takes_sharding: bool = False
    takes_soft_cap: bool = False

    def options(self, case: Case) -> dict[str, object]:
        if case.page_size or case.layers:
            raise NotImplementedError("it has no such cache")
        if case.chosen:
            raise NotImplementedError("it takes no lists of keys")
        if case.soft_cap and not self.takes_soft_cap:
            raise NotImplementedError("it has no soft cap")
        return _options_of_jax_nn(case)

    def __call__(self, case: Case, *arrays: Array, **options: Any) -> Array:
        if case.relative_bias:
            indices = jnp.indices((1, case.heads, case.queries, case.keys), sparse=True)[1:]
            bias = case.relative_biases(options.pop("table"), options.pop("buckets"), *indices)
            options["bias"] = bias.astype(case.dtype)
        if self.takes_sharding and case.task == "training step":
            options["q_sharding"] = training.head_sharding(case)
        return case.layout.from_batch_major(self.function(*map(case.layout.to_batch_major, arrays), **options))


def peer(library: str, backend: str) -> Peer:
    if library == "tokamax":
        return Peer(importlib.import_module(library).dot_product_attention, takes_sharding=True, takes_soft_cap=True)
    return Peer(functools.partial(jax.nn.dot_product_attention, implementation=backend))


def _options_of_jax_nn(case: Case) -> dict[str, object]:
    queries, keys = case.lengths()
    options: dict[str, object] = {"is_causal": case.causal}
    if case.soft_cap:
        options["logits_soft_cap"] = case.soft_cap
    if case.relative_bias:
        options |= relative_bias_of(case)
    if case.shared_bias:
        options["bias"] = shared_bias_of(case)
    if case.as_function:
        return options | {"is_causal": False, "mask": case.visible()[None, None]}
    match case.mask:
        case "padding":
            options |= {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
        case "part-filled" | "uneven":
            options["key_value_seq_lengths"] = keys
        case "window":
            options["local_window_size"] = (case.span - 1, 0)
        case "packed" | "packed-dense":
            options["mask"] = case.visible()[None, None]
    return options


def prepare(contender: Ours | Peer, inputs: Inputs) -> Trial:
    case = inputs.case
    if isinstance(contender, Ours) and (case.page_size or case.layers):
        run = serving.run_layers if case.layers else serving.run_paged
        return Trial(functools.partial(run, contender.implementation, inputs))
    if isinstance(contender, Ours) and case.task == "top keys":
        return ranking.prepare(functools.partial(top_keys, relu=True, implementation=contender.implementation), inputs)
    options = contender.options(case)
    attention = functools.partial(contender, case, **options)
    shapes = (case.layout.shape([batch], length, heads, dim) for batch, length, heads, dim in inputs.shapes.values())
    types = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in shapes]
    if case.task == "training step":
        trial = training.compile_step(inputs, attention)
    else:
        traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
        trial = _compile_attention(inputs, attention, traced, types[: 3 if case.task == "forward" else None])
    if isinstance(contender, Peer):
        return trial
    answer = explain(*types[:2], None if case.latent else types[2], **contender.keywords(case, options))
    return trial._replace(note=answer.implementation or "")


def _compile_attention(
    inputs: Inputs, attention: Callable[..., Array], traced: dict[str, np.ndarray], types: list[jax.ShapeDtypeStruct]
) -> Trial:
    def passes(traced: dict[str, Array], *arrays: Array) -> list[Array]:
        function = functools.partial(attention, **traced)
        if inputs.case.task == "forward":
            return [function(*arrays)]
        if inputs.case.task in derivatives.DERIVATIVES:
            return derivatives.results_of(inputs.case.task, function, arrays[:3], arrays[4:], arrays[3])
        learned = {name: x for name, x in traced.items() if name in ("table", "bias")}
        output, pull_back = jax.vjp(lambda qkv, learned: function(*qkv, **learned), arrays[:3], learned)
        return jax.tree.leaves([output, pull_back(arrays[3])])

    compiled = jax.jit(passes).lower(traced, *types).compile()

    def check() -> FirstRun:
        options = jax.device_put(traced)
        runs = jax.device_get(comparison.results_to_check(lambda: compiled(options, *inputs.arguments(_put))))
        copies = itertools.cycle([inputs.arguments(_put, copy) for copy in range(inputs.copies)])
        return FirstRun(max(map(inputs.error_of, runs)), Work(lambda: compiled(options, *next(copies)), _wait))

    return Trial(check, memory_of(compiled))


def _put(array: np.ndarray) -> Array:
    return jax.device_put(array).block_until_ready()


def _wait(results: list[Array]) -> None:
    results[0].block_until_ready()  # All results are ready together, and `jax.block_until_ready` costs microseconds.


def matrix_product(size: int, dtype: str) -> Work:
    a, b = (_put(noise(seed, (size, size), dtype)) for seed in range(2))
    return Work(lambda: jnp.matmul(a, b))


def copy(size: int) -> Work:
    """Negates an array in place. With a new array for each call, a CPU would be timed on its page faults."""
    negate = jax.jit(jnp.negative, donate_argnums=0)
    held = [negate(jnp.array(noise(0, (size // 4,), "float32")))]

    def start() -> list[Array]:
        held[0] = negate(held[0])
        return held

    return Work(start, _wait)
