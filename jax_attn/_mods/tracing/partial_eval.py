"""Interprets a user's jaxpr. It hoists all that does not mix queries and keys, and emits steps for the rest.

A variable of the jaxpr holds one of:

- a `Hoisted` value, of any shape;
- the number of a step;
- an unrolled vector: a NumPy array of such scalars;
- a `TableView`, which is resolved to one of those only when something other than a further index needs it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.typing import DTypeLike

from jax_attn._mods.jaxprs import CALLS, CUSTOM_RULE_CALLS, IDENTITIES, avals, eval_equation, is_float, is_from_jax
from jax_attn._mods.options import MaskMod, Mod, ScoreMod
from jax_attn._mods.program.builder import Builder, Unsupported, scalar, scalar_type
from jax_attn._mods.program.ir import dtype_of
from jax_attn._mods.tracing import vectors, wide
from jax_attn._mods.tracing.custom_rules import CustomRules
from jax_attn._mods.tracing.guards import guard_gradient
from jax_attn._mods.tracing.hoisted import POSITIONS, Hoisted, Hoister, Scalar, clamp_index
from jax_attn._mods.tracing.lookups import TableView, TracedValue, match_indexing
from jax_attn._problem import Shaped

_INLINED_LITERALS = (0, 1, -1, np.inf, -np.inf)  # Others are operands, so that another value needs no other kernel.
_INDEX_ARITHMETIC = {"add", "sub", "mul", "div", "rem", "neg", "min", "max", "and", "or", "not", *wide.COMPARISONS}


class PartialEvaluator(Builder[TracedValue]):
    def __init__(self, mod_type: type[Mod], hoister: Hoister) -> None:
        super().__init__()
        self.mod_type, self.hoister = mod_type, hoister
        self.line = ""  # The user's source line that made the current equation.
        self._operand_names: dict[Hoisted, str] = {}
        self._library_depth = 0  # How many of the enclosing jaxprs are JAX's own or ours, and not the user's.
        self._rules = CustomRules(self, is_enabled=mod_type is ScoreMod)
        self._branch_conditions: list[int] = []  # For each enclosing `cond`, whether the current branch is taken.

    def values_by_name(self) -> dict[str, Hoisted]:
        """The hoisted value behind each operand that a step reads."""
        return {name: value for value, name in self._operand_names.items()}

    def constant(self, value: Array | np.ndarray) -> Hoisted:
        return self.hoister.constant(value)

    def as_step(self, value: TracedValue) -> int:
        """Returns the step for a scalar. In a branch of a `cond`, its gradient passes only where that is taken."""
        step = self._read(value)
        if self.steps[step].type == "float" and self.steps[step].operation != "literal" and self.mod_type is ScoreMod:
            for is_taken in self._branch_conditions:
                step = self.emit("select", "float", is_taken, step, self.emit("stop_gradient", "float", step))
        return step

    def _read(self, value: TracedValue) -> int:
        value = self._resolve(value)
        if not isinstance(value, Hoisted):
            return cast(int, value)
        if value.literal is not None and value.literal in _INLINED_LITERALS:
            return self.literal(value.literal, scalar_type(value.dtype))
        assert value.read
        return self._emit_read(value.read, value)

    def _emit_read(self, read: str, value: Hoisted, *indices: int) -> int:
        name = self._operand_names.setdefault(value, f"{self.mod_type.name}_{len(self._operand_names)}")
        return self.emit(read, scalar_type(value.dtype), *indices, detail=name)

    def equation(self, equation: JaxprEqn, inputs: list[TracedValue]) -> list[TracedValue]:
        name, in_avals, out_avals = equation.primitive.name, avals(equation.invars), avals(equation.outvars)
        if not self._library_depth:
            self.line = source_info_util.summarize(equation.source_info)
        if name in IDENTITIES:
            return inputs
        if name in CALLS:
            results = self.run_nested(equation.params[CALLS[name]], *inputs)
            group = self._head_divisor(equation, inputs)
            return [replace(cast(Hoisted, results[0]), head_group=group)] if group else results
        if equation.effects:
            raise Unsupported(f"`{name}`, which has a side effect")
        if name in ("dynamic_slice", "gather") and isinstance(inputs[0], np.ndarray) and _is_hoisted(inputs[0]):
            inputs = [self._pack(inputs[0], in_avals[0]), *inputs[1:]]
        if view := match_indexing(equation, inputs, self.elements, self.constant):
            return [view]

        inputs = list(map(self._resolve, inputs))
        is_unrolled = not any(isinstance(each, Hoisted) and each.shape for each in inputs)
        if name in vectors.REARRANGING and is_unrolled and vectors.have_at_most(vectors.SHORT, out_avals):
            return vectors.rearrange(equation, list(map(self.elements, inputs)))
        if all(map(_is_hoisted, inputs)):
            hoisted = self._hoist(equation, list(map(self._pack, inputs, in_avals)))
            if all(map(self._can_hoist, hoisted)):
                return [*hoisted]

        if name in CUSTOM_RULE_CALLS:
            return self._rules.emit_call(equation, inputs)
        if name == "cond":
            return self._cond(equation, *inputs)
        if not vectors.have_at_most(vectors.LONGEST, [*in_avals, *out_avals]):
            raise Unsupported(f"`{name}` of arrays with more than {vectors.LONGEST:,} elements")
        elements, dtype = list(map(self.elements, inputs)), out_avals[0].dtype
        if name in vectors.REARRANGING:
            return vectors.rearrange(equation, elements)
        if name == "dot_general":
            return [vectors.contract(equation, elements, functools.partial(self._dot, dtype))]
        if combine := vectors.REDUCTIONS.get(name):
            return [vectors.reduce(equation, elements[0], functools.partial(self._apply, combine, dtype))]
        return [vectors.map_elements(functools.partial(self.elementwise, equation), *elements)]

    def _dot(self, dtype: np.dtype, pairs: Iterable[tuple[Scalar, Scalar]]) -> int:
        """Sums the products of the pairs. Floats are rounded once, at the end."""
        type_ = scalar_type(dtype)
        multiply, add = ("and", "or") if type_ == "bool" else ("mul", "add")
        factors = ([self.emit("convert", type_, self.as_step(each)) for each in pair] for pair in pairs)
        products = (self.emit(multiply, type_, *pair) for pair in factors)
        return self._narrow(functools.reduce(functools.partial(self.emit, add, type_), products), dtype)

    def _cond(self, equation: JaxprEqn, index: TracedValue, *inputs: TracedValue) -> list[TracedValue]:
        """Computes every branch, and selects among their results."""
        branches = []
        for number, branch in enumerate(equation.params["branches"]):
            self._branch_conditions.append(self.emit("eq", "bool", self._read(index), self.literal(number, "int")))
            branches.append(self.run_nested(branch, *inputs))
            self._branch_conditions.pop()
        return [
            self.call(lax.select_n, [scalar(np.int32), *[aval] * len(cases)], index, *cases)[0]
            for aval, *cases in zip(avals(equation.outvars), *branches, strict=True)
        ]

    def elementwise(self, equation: JaxprEqn, *inputs: TracedValue) -> TracedValue:
        name, dtype = equation.primitive.name, avals(equation.invars)[0].dtype
        hoisted = [x for x in inputs if isinstance(x, Hoisted)]
        if len(hoisted) < len(inputs) or not wide.needs_two_words(name, dtype, self.hoister.call.accumulation_dtype):
            return super().elementwise(equation, *inputs)
        word = scalar(wide.word_dtype(dtype))
        words = [self.hoister.map(part, word, [x]) for x in hoisted for part in (wide.high_word, wide.low_word)]
        return self.call(functools.partial(wide.apply_to_words, name), [word] * 4, *words)[0]

    def run_nested(self, jaxpr: Jaxpr | ClosedJaxpr, *inputs: TracedValue, is_ours: bool = False) -> list[TracedValue]:
        """Keeps `line` within a library's function, whose cached jaxpr may have the line of an earlier caller."""
        is_library = is_ours or is_from_jax(jaxpr)
        self._library_depth += is_library
        try:
            return self.run(jaxpr, *inputs)
        finally:
            self._library_depth -= is_library

    def call(
        self, function: Callable[..., object], shapes: Sequence[Shaped], *inputs: TracedValue
    ) -> list[TracedValue]:
        return self.run_nested(jax.make_jaxpr(function)(*shapes), *inputs, is_ours=True)

    # Hoisting.

    def _hoist(self, equation: JaxprEqn, inputs: list[Hoisted]) -> list[Hoisted]:
        """Returns the equation's results as hoisted values. The caller checks that none mixes queries and keys."""
        name, arguments, literals = equation.primitive.name, self.hoister.arguments, [x.literal for x in inputs]
        # Indexing tests whether an index is negative. With that folded, `batch` and `head` reach a table as they are.
        if name == "lt" and literals[1] == 0 and inputs[0] in (arguments["batch"], arguments["head"]):
            return [self.constant(np.array(False))]
        if name == "select_n" and literals[0] is not None and inputs[0].dtype == np.bool_:
            return [inputs[1 + int(literals[0])]]
        if name == "convert_element_type" and inputs[0].dtype == avals(equation.outvars)[0].dtype:
            return inputs

        guard = self._rules.guard_hoisted_call if name in CUSTOM_RULE_CALLS else guard_gradient
        shift = self._shift_of(name, inputs)
        is_on_indices = name in _INDEX_ARITHMETIC and not any(x.shape or is_float(x) for x in inputs)
        apply = self.hoister.map_elementwise if is_on_indices else self.hoister.map

        def result(number: int, aval: Shaped) -> Hoisted:
            operation = guard(equation, lambda *arrays: eval_equation(equation, *arrays)[number], inputs)
            value = apply(operation, aval, inputs)
            return value if shift is None else replace(value, shift=shift)

        return list(itertools.starmap(result, enumerate(avals(equation.outvars))))

    def _head_divisor(self, call: JaxprEqn, inputs: list[TracedValue]) -> int:
        """Returns n for `head // n` with a known n, which is how a function finds its KV head under GQA; or else 0."""
        if call.primitive.name != "jit" or call.params["name"] != "floor_divide":
            return 0
        divisor = getattr(inputs[-1], "literal", None)
        is_of_head = is_from_jax(call.params["jaxpr"]) and inputs[0] is self.hoister.arguments["head"]
        return max(int(divisor), 0) if is_of_head and isinstance(divisor, np.integer) else 0

    def _shift_of(self, name: str, inputs: list[Hoisted]) -> int | None:
        """Infers `Hoisted.shift` for a primitive's result, by rules that hold exactly even where integers wrap."""
        if name in wide.COMPARISONS and set(inputs) == {self.hoister.arguments[each] for each in POSITIONS}:
            return 0
        if not inputs or any(each.shift is None or each.dtype != np.int32 for each in inputs):
            return None
        a, b = inputs[0], inputs[-1]
        assert a.shift is not None and b.shift is not None
        if name == "mul" and (a.literal is not None or b.literal is not None):
            return int(b.literal) * a.shift if a.literal is None else int(a.literal) * b.shift
        return {"add": a.shift + b.shift, "sub": a.shift - b.shift, "neg": -a.shift}.get(name)

    def _can_hoist(self, value: Hoisted) -> bool:
        return value.read is not None and (self.hoister.has_diagonals or value.read != "per_diagonal")

    def _pack(self, value: TracedValue, aval: Shaped) -> Hoisted:
        """Stacks an unrolled vector of hoisted scalars into one hoisted value."""
        if isinstance(value, Hoisted):
            return value
        return self.hoister.map(lambda *each: jnp.stack(each).reshape(aval.shape), aval, self.elements(value).flat)

    def elements(self, value: TracedValue) -> np.ndarray:
        """Unrolls any value into an array of scalars."""
        value = self._resolve(value)
        if isinstance(value, Hoisted) and value.shape:
            return np.array(self.hoister.elements(value), object).reshape(value.shape)
        return np.array(value, object)

    def _apply(self, function: Callable[..., Array], dtype: DTypeLike, *inputs: Scalar) -> Scalar:
        """Applies a JAX function whose result has this dtype, and hoists the result if it can."""
        if len(hoisted := [x for x in inputs if isinstance(x, Hoisted)]) == len(inputs):
            result = jax.ShapeDtypeStruct(max((x.shape for x in hoisted), key=len), dtype)
            if self._can_hoist(value := self.hoister.map(function, result, hoisted)):
                return value
        shapes = [scalar(dtype_of(self.steps[x].type) if isinstance(x, int) else x.dtype) for x in inputs]
        return cast(Scalar, self.call(function, shapes, *map(self.as_step, inputs))[0])

    # Look-ups.

    def _resolve(self, value: TracedValue) -> TracedValue:
        if not isinstance(value, TableView):
            return value
        if value.resolved is None:
            value.resolved = self._look_up(value)
        return value.resolved

    def _look_up(self, view: TableView) -> TracedValue:
        # An index that is the same for all of a head's scores is applied at once.
        table, indices = view.table, dict(view.indices)
        for axis, index in sorted(view.indices.items(), reverse=True):
            if isinstance(index, Hoisted) and index.read == "per_head":
                table = self.hoister.take(table, axis, index)
                indices = {each - (each > axis): index for each, index in indices.items() if each != axis}
        table, indices = self.hoister.prepare_look_up(table, indices)
        axes = sorted(indices)
        sizes = [table.shape[axis] for axis in axes]
        if isinstance(entries := math.prod(sizes), int) and entries > np.iinfo(np.int32).max:
            raise Unsupported(f"a look-up among {entries:,} entries, which int32 cannot count")

        clamped = [self._apply(functools.partial(clamp_index, table.shape[at]), np.int32, indices[at]) for at in axes]
        terms = [
            self._apply(functools.partial(jnp.multiply, math.prod(sizes[after:])), np.int32, index)
            for after, index in enumerate(clamped, 1)
        ]
        flat = functools.reduce(functools.partial(self._apply, lax.add, np.int32), terms) if axes else None

        if not isinstance(flat, int):
            rows = table if flat is None else self.hoister.take_flat(table, axes, flat)
            if rows.shape != view.shape:
                rows = self.hoister.map(lambda x: x.reshape(view.shape), view, [rows])
            return self._fill_out_of_range(view, rows)
        if len(axes) < len(table.shape):
            return self._look_up_elements(view)
        needs_bounds = table.dtype == np.bool_ and self.mod_type is MaskMod  # See `bounds.bound_entries`.
        entry = self._emit_read("entry", table, flat, *map(self.as_step, clamped if needs_bounds else ()))
        return self._fill_out_of_range(view, vectors.create([entry], view.shape))

    def _look_up_elements(self, view: TableView) -> TracedValue:
        """Unrolls a look-up of a whole row, at an index that only the kernel knows."""
        if not vectors.have_at_most(vectors.LONGEST, [view]):
            raise Unsupported(f"a look-up of a row with more than {vectors.LONGEST:,} elements; index all its axes")
        free = [axis for axis in range(len(view.table.shape)) if axis not in view.indices]
        points = itertools.product(*(range(view.table.shape[axis]) for axis in free))
        rest = ({axis: self.constant(np.array(i, np.int32)) for axis, i in zip(free, at, strict=True)} for at in points)
        elements = (self._look_up(replace(view, indices=view.indices | each, shape=())) for each in rest)
        return vectors.create(elements, view.shape)

    def _fill_out_of_range(self, view: TableView, value: TracedValue) -> TracedValue:
        for axis, fill in view.fills.items():
            in_range = self._apply(functools.partial(_is_in_range, view.table.shape[axis]), bool, view.indices[axis])
            select = functools.partial(self._apply, functools.partial(_or_fill, fill), view.dtype, in_range)
            if isinstance(value, Hoisted) and isinstance(in_range, Hoisted):
                value = select(value)
            else:
                value = vectors.map_elements(select, self.elements(value))
        return value


def _is_hoisted(value: TracedValue) -> bool:
    """Whether it is a hoisted value, or an unrolled vector of nothing else."""
    return all(isinstance(each, Hoisted) for each in np.array(value, object).flat)


def _is_in_range(size: int, index: Array) -> Array:
    return clamp_index(size, index).astype(index.dtype) == index


def _or_fill(fill: float, condition: Array, x: Array) -> Array:
    return jnp.where(condition, x, jnp.asarray(fill, x.dtype))
