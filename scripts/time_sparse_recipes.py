"""Times the whole recipes of docs/guides/sparse-attention.md against dense attention, with the choice of keys.

    python scripts/time_sparse_recipes.py dsa 2048 4096 8192

All is float32. `tiles` has 4 heads of 64, and keeps an eighth of the tiles. The others have 16 heads on one key head of
128, 1,024 keys a query, and an indexer with 4 heads of 64. All but the decoding steps time both passes.
"""

import argparse
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_attn
from jax_attn._tools.bench.timing import paired_ratio

GUIDE = Path(__file__).parents[1] / "docs/guides/sparse-attention.md"
COUNT, PAGE_SIZE = 1024, 64
Calls = tuple[Callable[[], object], Callable[[], object]]  # The dense one, and the sparse one.

recipes: dict[str, Any] = {}
causal = functools.partial(jax_attn.dot_product_attention, is_causal=True)
rng = np.random.default_rng(0)


def normal(*shape: int) -> Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32))


def inputs(length: int) -> tuple[list[Array], dict[str, Array]]:
    """Returns the query, key and value; and the indexer's arrays."""
    indexer = {"query": normal(1, length, 4, 64), "key": normal(1, length, 1, 64), "weights": normal(1, length, 4) / 16}
    return [normal(1, length, heads, 128) for heads in (16, 1, 1)], indexer


def both_passes(function: Callable[..., object], *arrays: object) -> Callable[[], object]:
    def loss(arrays: tuple[object, ...]) -> Array:
        return sum((x**2).sum() for x in jax.tree.leaves(function(*arrays)))

    return functools.partial(jax.jit(jax.grad(loss)), arrays)


def dsa(length: int) -> Calls:
    arrays, indexer = inputs(length)
    sparse = functools.partial(recipes["attention_and_indexer_loss"], count=COUNT)
    return both_passes(causal, *arrays), both_passes(sparse, indexer, *arrays)


def nsa(length: int) -> Calls:
    arrays, gates = inputs(length)[0], normal(3, 1, length, 16, 1)
    return both_passes(causal, *arrays), both_passes(recipes["native_sparse_attention"], *arrays, gates)


def tiles(length: int) -> Calls:
    def sparse(query: Array, key: Array, value: Array) -> Array:
        return recipes["attend_to_tiles"](query, key, value, recipes["best_tiles"](query, key, length // 512))

    arrays = [normal(1, length, 4, 64) for _ in range(3)]
    return both_passes(jax_attn.dot_product_attention, *arrays), both_passes(sparse, *arrays)


def decode(length: int, is_paged: bool = False) -> Calls:
    """Each step rewrites the last token of a full cache."""
    (query, key, value), indexer = inputs(length)
    table = jnp.asarray(rng.permutation(length // PAGE_SIZE)[None]) if is_paged else None
    token = jax.tree.map(lambda x: x[:, -1:], (query, key, value, indexer))

    def filled(*arrays: Array, latent_dim: int | None = None) -> jax_attn.KVCache:
        kind = {"kind": "paged", "page_size": PAGE_SIZE} if is_paged else {}
        spec = jax_attn.CacheSpec(**kind, latent_dim=latent_dim)
        return jax_attn.KVCache.create(arrays[0].shape, spec=spec).append(*arrays, page_table=table)

    def dense(caches: tuple[jax_attn.KVCache], table: Array, query: Array, key: Array, value: Array, _: object) -> Any:
        cache = caches[0].append(key, value, page_table=table)
        return (cache,), cache.attend(query, page_table=table)

    def repeated(step: Callable[..., Any], *caches: jax_attn.KVCache) -> Callable[[], Array]:
        run = jax.jit(lambda caches, *rest: step([x.truncate(length - 1) for x in caches], *rest), donate_argnums=0)
        held = list(caches)

        def call() -> Array:
            held[:], output = run(held, table, *token)
            return output

        return call

    sparse, index_cache = functools.partial(recipes["step"], count=COUNT), filled(indexer["key"], latent_dim=64)
    return repeated(dense, filled(key, value)), repeated(sparse, filled(key, value), index_cache)


def main() -> None:
    cases = {case.__name__: case for case in (dsa, nsa, tiles, decode)}
    cases["paged-decode"] = functools.partial(decode, is_paged=True)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=cases)
    parser.add_argument("lengths", nargs="+", type=int, help="multiples of 1,024")
    parser.add_argument("--pairs", type=int, default=3, help="of samples (default: %(default)s)")
    args = parser.parse_args()
    if any(length < 1 or length % 1024 for length in args.lengths):
        parser.error("The lengths must be positive multiples of 1,024.")
    for block in re.findall(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, recipes)
    for length in args.lengths:
        ratio = paired_ratio(*cases[args.recipe](length), args.pairs)
        print(f"{length:,} tokens: {ratio:.2f} times as fast as dense attention", flush=True)


if __name__ == "__main__":
    main()
