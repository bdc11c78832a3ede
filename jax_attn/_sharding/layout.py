"""How a pass is divided among devices, and what each device then does. Explicit and Auto meshes share all of it.

Examples, heads and queries are independent, so these three may be split. Each device needs all the keys of its examples
and heads, and whole head dims. A gradient is summed over the mesh axes that split the work but not its own array.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._core.passes import Arrays
from jax_attn._problem import blocks
from jax_attn._problem.problem import Config, accumulation_dtype, axes_of
from jax_attn._problem.signature import labels_of
from jax_attn._sharding.meshes import NO_MESH

MeshAxes = tuple[Any, ...]
Splits = dict[str, MeshAxes]  # For each label of `labels_of`, the mesh axes that split it, major first.
Pass = Callable[[Arrays], Arrays]


def splits_in(spec: Iterable[Any], name: str, config: Config, ndim: int) -> Splits:
    """From a `PartitionSpec` with an entry for each axis of the array `name`."""
    axes = (() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return dict(zip(labels_of(name, config, ndim), axes, strict=True))


@dataclass(frozen=True)
class Layout:
    config: Config
    sizes: dict[str, int]  # Of the whole problem, by label.
    splits: Splits
    mesh: Mapping[Any, int]

    @classmethod
    def following(
        cls, config: Config, arrays: Mapping[str, Any], query: Splits, key: Splits, mesh: Mapping[Any, int]
    ) -> "Layout":
        """The layout that moves the least, for a query and a key that arrive split as given."""
        sizes = {
            label: size
            for name in ("key", "query")
            for label, size in zip(labels_of(name, config, arrays[name].ndim), arrays[name].shape, strict=True)
        }

        def shards(axes: MeshAxes) -> int:
            return math.prod(mesh[axis] for axis in axes)

        def dividing(size: int, axes: MeshAxes) -> MeshAxes:
            return axes if size % shards(axes) == 0 else dividing(size, axes[:-1])

        splits = {label: dividing(sizes[label], axes) for label, axes in query.items() if label != "d"}
        # What the query leaves whole follows the key, as when one learned query meets a sharded batch.
        taken = {axis for axes in splits.values() for axis in axes}
        for label, axes in splits.items():
            offered = key.get("k" if label == "n" else label, ())
            if not axes and taken.isdisjoint(offered):
                splits[label] = dividing(sizes[label], offered)

        # Too few key heads stay as they are, on several devices each: cutting them would mean gathering their gradient.
        enough = sizes["k"] % shards(splits["n"]) == 0
        splits["k"] = splits["n"] if enough else dividing(math.gcd(sizes["k"], shards(key["k"])), splits["n"])
        splits["s"] = splits["t"] if key["s"] == splits["t"] == dividing(sizes["s"], splits["t"]) else ()
        return cls(config, sizes, splits, mesh)

    def spec(self, name: str, shape: tuple[int, ...]) -> jax.P:
        """How a device holds the array `name`. Keys are gathered, but their gradients are scattered again."""
        return jax.P(*(axes or None for axes in self._splits_of(name, shape).values()))

    def _splits_of(self, name: str, shape: tuple[int, ...]) -> Splits:
        def split(label: str, size: int) -> MeshAxes:
            whole = size != self.sizes.get(label) or (label == "s" and name not in ("d_key", "d_value"))
            return () if whole else self.splits.get(label, ())

        labels = labels_of(name, self.config, len(shape))
        return {label: split(label, size) for label, size in zip(labels, shape, strict=True)}

    def share_of(self, arrays: Mapping[str, Any]) -> Arrays:
        """The types of the operands that `run_share` hands to its pass."""
        seen: dict[str, Any] = {}

        def record(share: Arrays) -> Arrays:
            seen.update({name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in share.items()})
            return {}

        def held(name: str, x: Any) -> jax.ShapeDtypeStruct:
            shards = (math.prod(self.mesh[axis] for axis in axes) for axes in self._splits_of(name, x.shape).values())
            return jax.ShapeDtypeStruct(tuple(map(operator.floordiv, x.shape, shards)), x.dtype)

        with jax.sharding.use_abstract_mesh(NO_MESH):
            trace = jax.make_jaxpr(lambda share: self.run_share(record, share, {}), axis_env=list(self.mesh.items()))
            trace({name: held(name, x) for name, x in arrays.items()})
        return seen

    def run_share(self, run: Pass, arrays: Arrays, result_shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
        """One device's results from its operands, both as `spec` says. `result_shapes` are the whole problem's."""
        if queries := self.splits["t"]:
            length = self.sizes["t"] // lax.axis_size(queries)
            arrays = blocks.from_corner(self.config, arrays, lax.axis_index(queries) * length, 0)
        results = run(arrays) if self.splits["k"] == self.splits["n"] else self._with_own_key_heads(run, arrays)
        return {name: self._summed(name, results[name], shape) for name, shape in result_shapes.items()}

    def _with_own_key_heads(self, run: Pass, arrays: Arrays) -> Arrays:
        """Picks, from the key heads that several devices hold, those that this one's query heads read."""
        heads, group = arrays["query"].shape[-2], self.sizes["n"] // self.sizes["k"]
        first = heads * lax.axis_index(self.splits["n"][len(self.splits["k"]) :])
        own = (first + jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)) // group

        def has_key_heads(name: str) -> bool:
            return "k" in axes_of(name, self.config)

        results = run({name: x[..., own, :] if has_key_heads(name) else x for name, x in arrays.items()})
        for name in filter(has_key_heads, results):
            held = arrays[name.removeprefix("d_")]
            wide = accumulation_dtype(held.dtype)
            results[name] = jnp.zeros(held.shape, wide).at[..., own, :].add(results[name]).astype(held.dtype)
        return results

    def _summed(self, name: str, share: Array, shape: tuple[int, ...]) -> Array:
        own = self._splits_of(name, shape)
        kept = {axis for axes in own.values() for axis in axes}
        over = tuple(dict.fromkeys(axis for axes in self.splits.values() for axis in axes if axis not in kept))
        if not over and not own.get("s"):
            return share
        total = share.astype(jnp.promote_types(share.dtype, jnp.float32))
        if own.get("s"):
            total = lax.psum_scatter(total, own["s"], scatter_dimension=list(own).index("s"), tiled=True)
        return lax.psum(total, over).astype(share.dtype)
