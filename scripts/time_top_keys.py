"""Times causal `top_keys` and its gradient, beside `einsum` and `lax.top_k` over chunks of queries.

Arguments name the cases to run. The default is all of them, which takes several minutes on two cores.
"""

import functools
import statistics
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jax_attn
from jax_attn._api.top_keys import RankingOptions
from jax_attn._backends.cpu.backend import processor
from jax_attn._tools.bench import timing


class Case(NamedTuple):
    """One example, and one key head."""

    queries: int = 16384
    keys: int = 16384
    heads: int = 16
    dim: int = 128
    count: int = 1024
    block_size: int = 1
    dtype: str = "float32"


CASES = {
    "16-heads": Case(),
    "bfloat16": Case(dtype="bfloat16"),
    "64-heads": Case(8192, 8192, heads=64, count=2048),
    "4-heads": Case(heads=4, dim=64),
    "1-head": Case(heads=1),
    "blocks": Case(count=16, block_size=64),
    "step": Case(1, 131072, heads=64, count=2048, dtype="bfloat16"),
    "1-head-step": Case(1, 131072, heads=1, count=2048),
}
CHUNK, STAGES = 256, 8  # Queries in a chunk; and parts of the sequence, each of which skips the keys after it.


def fused(case: Case, query: Array, key: Array, weights: Array) -> tuple[Array, Array]:
    masks: RankingOptions = {"is_causal": True, "causal_alignment": "bottom_right"}
    return jax_attn.top_keys(query, key, case.count, weights=weights, relu=True, block_size=case.block_size, **masks)


def chunked(case: Case, query: Array, key: Array, weights: Array) -> tuple[Array, Array]:
    """The fastest plain JAX that we found on a CPU. It skips most hidden keys, and adds up one head at a time."""

    def one_chunk(keys: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        queries, weights, positions = chunk

        def products(rows: Array) -> Array:
            return jax.nn.relu(jnp.einsum("...d,sd->...s", rows, keys, preferred_element_type=jnp.float32))

        def add_head(total: Array, head: tuple[Array, Array]) -> tuple[Array, None]:
            return total + products(head[0]) * head[1][:, None], None

        if len(queries) == 1:
            scores = jnp.einsum("ths,th->ts", products(queries), weights)
        else:
            by_head = (queries.swapaxes(0, 1), weights.T)
            scores, _ = jax.lax.scan(add_head, jnp.zeros((len(queries), len(keys))), by_head)
        scores = jnp.where(jnp.arange(len(keys)) <= positions[:, None], scores, -jnp.inf)
        scores, indices = jax.lax.top_k(scores.reshape(len(scores), -1, case.block_size).max(axis=-1), case.count)
        return jnp.where(scores == -jnp.inf, -1, indices), scores

    size, first = min(CHUNK, case.queries), case.keys - case.queries
    stages = min(STAGES, case.queries // size)
    rows = [x.reshape(stages, -1, size, *x.shape[1:]) for x in (query[0], weights[0], jnp.arange(first, case.keys))]
    parts = []
    for stage in range(stages):
        end = max(first + (stage + 1) * case.queries // stages, case.count * case.block_size)
        parts.append(jax.lax.map(functools.partial(one_chunk, key[0, :end, 0]), tuple(x[stage] for x in rows)))
    indices, scores = (jnp.concatenate(each).reshape(1, case.queries, 1, -1) for each in zip(*parts, strict=True))
    return indices, scores


def with_gradients(case: Case, *arrays: Array) -> object:
    scores, pull_back = jax.vjp(lambda *arrays: fused(case, *arrays)[1], *arrays)
    return pull_back(scores)


def measure(case: Case) -> str:
    shapes = ((1, case.queries, case.heads, case.dim), (1, case.keys, 1, case.dim), (1, case.queries, case.heads))
    seeds, dtypes = jax.random.split(jax.random.key(0), 3), (case.dtype, case.dtype, "float32")
    arrays = list(map(jax.random.normal, seeds, shapes, dtypes))
    functions = {"top_keys": fused, "chunked": chunked} | (
        {"with gradients": with_gradients} if case.queries > 1 else {}
    )
    programs = {name: jax.jit(functools.partial(f, case)).lower(*arrays).compile() for name, f in functions.items()}

    ours, theirs, *_ = jax.block_until_ready([program(*arrays) for program in programs.values()])
    if not jnp.allclose(ours[1], theirs[1], rtol=1e-2, atol=0.1):
        raise RuntimeError("The two find different scores.")
    del ours, theirs, _
    works = {name: (timing.Work(functools.partial(program, *arrays)), 1.0) for name, program in programs.items()}
    failures: dict[str, Exception] = {}
    samples = timing.interleave(works, jax.default_backend() == "cpu", failures)
    if failures:
        raise next(iter(failures.values()))

    def summary(name: str) -> str:
        memory = programs[name].memory_analysis()
        mebibytes = (memory.output_size_in_bytes + memory.temp_size_in_bytes) / 2**20
        return f"{name} {statistics.median(samples[name]) * 1e3:,.1f} ms in {mebibytes:.0f} MiB"

    ratio = statistics.median(samples["chunked"]) / statistics.median(samples["top_keys"])
    return f"{ratio:.1f} times as fast; {', '.join(map(summary, programs))}"


if __name__ == "__main__":
    print(processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind)
    print("Memory is XLA's count of results and temporaries. The CPU kernel adds a few MiB for each thread.")
    for name in sys.argv[1:] or CASES:
        print(f"{name}: {measure(CASES[name])}", flush=True)
