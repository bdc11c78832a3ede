"""How a pass is divided among devices, and what each device then does. Explicit and Auto meshes have this in common.

Examples, heads and queries are independent, so these may be split. So may the keys (split-KV), whose parts are then
merged by their statistics. Head dims stay whole. A gradient is summed over the mesh axes that split the work but not
its own array.
"""

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import EllipsisType

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_attn._problem import Arrays, Config, MeshAxes, Operand, Pass, Runner, Shaped, Shapes
from jax_attn._problem.meshes import NO_MESH
from jax_attn._problem.operands import KEY, OUTPUT, QUERY, VALUE, accumulation_dtype
from jax_attn._problem.passes import BACKWARD, ForwardPass
from jax_attn._problem.ranking import TopKeys
from jax_attn._problem.rows import merge_parts, round_output
from jax_attn._problem.sparse import ENTRY_WEIGHTS

Splits = dict[str, MeshAxes]  # For each label of `Config.axis_labels`, the mesh axes that split it, major first.

# Moving the query also moves the output, the statistics and their gradients, and split keys cost a float32 sum.
_WEIGHT_OF_THE_QUERY = 4


def splits_in(spec: Iterable[Hashable], operand: Operand, config: Config, ndim: int) -> Splits:
    """Converts a `PartitionSpec`, which must have an entry for each axis of the array."""
    axes = (() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return dict(zip(config.axis_labels(operand, ndim), axes, strict=True))


def leading_operands(config: Config, shapes: Shapes) -> list[Operand]:
    """The operands whose shardings a plan follows, starting with the most expensive to move."""
    operands = [operand for operand in config.operands if operand.is_large and "u" not in operand.axes]
    sizes = {operand: math.prod(shapes[operand].shape) for operand in operands}
    if any(map(jax.export.is_symbolic_dim, sizes.values())):
        return [QUERY, KEY]
    operands = [operand for operand in operands if operand in (KEY, VALUE) or sizes[operand] >= sizes[QUERY]]
    sizes[QUERY] *= _WEIGHT_OF_THE_QUERY
    return sorted(operands, key=lambda operand: -sizes[operand])


@dataclass(frozen=True)
class PartitionPlan:
    config: Config
    sizes: dict[str, int]  # Of the whole call, by label.
    splits: Splits
    scattered: MeshAxes  # Over these the keys arrive split and are gathered. Their gradients are scattered again.
    mesh: Mapping[Hashable, int]

    @classmethod
    def create(
        cls,
        config: Config,
        shapes: Shapes,
        arriving: Mapping[Operand, Splits],
        mesh: Mapping[Hashable, int],
        is_ring: bool = False,
    ) -> "PartitionPlan":
        """The plan that moves the least. `arriving` says how the `leading_operands` are split, in their order.

        A ring has divided the queries and the keys already, so only its examples and heads are split further.
        """
        sizes = config.sizes(shapes)

        def shards(axes: MeshAxes) -> int:
            return math.prod(mesh[axis] for axis in axes)

        def dividing(size: int, axes: MeshAxes) -> MeshAxes:
            return axes if size % shards(axes) == 0 else dividing(size, axes[:-1])

        # Each operand keeps those of its mesh axes that no earlier one has put to another use.
        splits: Splits = {label: () for label in sizes if label not in "kdv"}
        whole = set("ts" if is_ring else "").union(*(option.whole_axes for option in config.options))
        for operand, offered in arriving.items():
            for label, size in config.sizes_of(operand, shapes[operand].shape).items():
                if (target := "n" if label == "k" else label) in splits.keys() - whole and size == sizes[label]:
                    taken = {axis for axes in splits.values() for axis in axes}
                    free = tuple(axis for axis in offered[label] if axis not in taken)
                    splits[target] = dividing(sizes[target], splits[target] + free)
        if shards(splits["s"]) == sizes["s"]:  # With one key each, a bias would look as if all keys shared it.
            splits["s"] = ()
        if config.find(TopKeys):
            # A score is a sum over a key head's query heads. Mesh axes that would part those split the queries instead.
            kept = dividing(sizes["k"], splits["n"])
            splits["t"], splits["n"] = dividing(sizes["t"], splits["t"] + splits["n"][len(kept) :]), kept

        # Too few key heads stay as they are, on several devices each: cutting them would mean gathering their gradient.
        key = arriving[KEY]
        enough = sizes["k"] % shards(splits["n"]) == 0
        splits["k"] = splits["n"] if enough else dividing(math.gcd(sizes["k"], shards(key["k"])), splits["n"])
        is_gathered = key.get("s") == splits["t"] == dividing(sizes["s"], splits["t"]) and not splits["s"]
        return cls(config, sizes, splits, splits["t"] if is_gathered else (), mesh)

    def spec(self, operand: Operand, shape: tuple[int, ...]) -> jax.P:
        """How the plan shards one array."""
        return jax.P(*(axes or None for axes in self._splits_of(operand, shape).values()))

    def _splits_of(self, operand: Operand, shape: tuple[int, ...]) -> Splits:
        splits = self.splits | {"s": self.scattered} if self._is_scattered(operand) else self.splits
        own = self.config.sizes_of(operand, shape)
        return {label: splits.get(label, ()) if size == self.sizes.get(label) else () for label, size in own.items()}

    def _is_scattered(self, operand: Operand) -> bool:
        return bool(self.scattered) and operand in (KEY.gradient, VALUE.gradient)

    def one_shard(self, shapes: Shapes) -> tuple[Config, Shapes]:
        """Returns the config and the shapes that `run_shard` gives its runner, for `explain`."""
        seen = []

        def record(config: Config, _: Pass, shard: Arrays) -> Arrays:
            seen.append((config, {operand: jax.ShapeDtypeStruct(x.shape, x.dtype) for operand, x in shard.items()}))
            return {}

        def held(operand: Operand, x: Shaped) -> jax.ShapeDtypeStruct:
            shards = (math.prod(self.mesh[a] for a in axes) for axes in self._splits_of(operand, x.shape).values())
            return jax.ShapeDtypeStruct(tuple(map(operator.floordiv, x.shape, shards)), x.dtype)

        with jax.sharding.use_abstract_mesh(NO_MESH):
            run = functools.partial(self.run_shard, record, BACKWARD, result_shapes={})
            trace = jax.make_jaxpr(run, axis_env=list(self.mesh.items()))
            trace({operand: held(operand, x) for operand, x in shapes.items()})
        return seen[0]

    def run_shard(
        self, run: Runner, pass_: Pass, arrays: Arrays, result_shapes: Mapping[Operand, tuple[int, ...]]
    ) -> Arrays:
        """Computes one device's results from its operands, both sharded as `spec` says. `result_shapes` are global."""
        config, keys = self.config, self.splits["s"]
        if self.splits["t"] or keys:
            config, arrays = config.at_block(arrays, self._first("t"), self._first("s"))
            config = replace(config, has_all_keys=config.has_all_keys and not keys)
        if self.splits["k"] != self.splits["n"]:
            run = functools.partial(self._with_own_key_heads, run)
        results = run(config, pass_, arrays)

        if not isinstance(pass_, ForwardPass):
            from_rows = config.gradients_from_rows(arrays) if keys and OUTPUT in arrays else {}
            for operand in (operand for operand in results if operand.gradient_of in from_rows):
                # Each device's copy already counts every key, so only one may enter the sum.
                results[operand] = jnp.where(lax.axis_index(keys) == 0, results[operand], 0)
            return {each: self._sum_over_devices(each, results[each], shape) for each, shape in result_shapes.items()}
        if ENTRY_WEIGHTS in results:  # It is a sum over a key head's query heads, which may lie on several devices.
            shape = result_shapes[ENTRY_WEIGHTS]
            results[ENTRY_WEIGHTS] = self._sum_over_devices(ENTRY_WEIGHTS, results[ENTRY_WEIGHTS], shape)
        if not keys:
            return results
        merged = merge_parts([results], config.layout, keys)
        return round_output(merged, results[OUTPUT].dtype)

    def _first(self, label: str) -> Array | int:
        axes = self.splits[label]
        return lax.axis_index(axes) * (self.sizes[label] // lax.axis_size(axes)) if axes else 0

    def _with_own_key_heads(self, run: Runner, config: Config, pass_: Pass, arrays: Arrays) -> Arrays:
        """Picks, from the key heads that several devices hold, those that this one's query heads read."""
        shard = config.sizes(arrays)
        heads, group = shard["n"], self.sizes["n"] // self.sizes["k"]
        if shard["k"] == 1:
            return run(config, pass_, arrays)
        first = heads * lax.axis_index(self.splits["n"][len(self.splits["k"]) :])
        own = (first + jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)) // group

        def own_heads(operand: Operand) -> tuple[EllipsisType | Array | slice, ...]:
            return (..., own, *[slice(None)] * (-1 - config.axis_of(operand, "k")))

        with_heads = (each for each, x in arrays.items() if config.sizes_of(each, x.shape).get("k") == shard["k"])
        picked = {operand: arrays[operand][own_heads(operand)] for operand in with_heads}
        results = run(config, pass_, arrays | picked)
        for operand in (operand for operand in results if "k" in operand.axes):
            part, wide = results[operand], accumulation_dtype(results[operand].dtype)
            held = tuple((config.sizes_of(operand, part.shape) | {"k": shard["k"]}).values())
            results[operand] = jnp.zeros(held, wide).at[own_heads(operand)].add(part.astype(wide)).astype(part.dtype)
        return results

    def _sum_over_devices(self, operand: Operand, part: Array, shape: tuple[int, ...]) -> Array:
        """Sums a derivative over the mesh axes that split the work but not this array."""
        own = self._splits_of(operand, shape)
        kept = {axis for axes in own.values() for axis in axes}
        over = tuple(dict.fromkeys(axis for axes in self.splits.values() for axis in axes if axis not in kept))
        if not over and not self._is_scattered(operand):
            return part
        total = part.astype(accumulation_dtype(part.dtype))
        if self._is_scattered(operand):
            total = lax.psum_scatter(total, self.scattered, scatter_dimension=list(own).index("s"), tiled=True)
        return lax.psum(total, over).astype(part.dtype)
