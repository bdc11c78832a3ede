"""Runs a jaxpr with its sites replaced, and without what only they needed.

A call that has a site in it is made again through JAX's public function for it. The new body closes over what it needs
from outside, so a mask that was built before a `scan` can be computed by the kernels within it.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jax_attn._integrations.fuse import call, custom_rules, scopes
from jax_attn._integrations.fuse.liveness import Liveness
from jax_attn._integrations.fuse.scopes import Scope, Variable
from jax_attn._integrations.fuse.sites import Site
from jax_attn._mods.jaxprs import avals
from jax_attn._problem import meshes

Values = dict[Variable, Array]
Results = list[Any]  # An array for each output, or None for one that nothing needs.


class JitOptions(NamedTuple):
    name: str
    shardings: tuple[tuple, tuple] | None  # Of the inputs and of the outputs.
    donated: tuple[bool, ...]

    @classmethod
    def of(cls, equation: JaxprEqn, donated: tuple[bool, ...] = ()) -> "JitOptions":
        params = equation.params
        shardings = (params["in_shardings"], params["out_shardings"]) if scopes.has_shardings(equation) else None
        return cls(params["name"], shardings, donated)

    def jit(self, function: Callable[..., Results]) -> Callable[..., Results]:
        function.__name__ = self.name
        jit = functools.partial(jax.jit, function, donate_argnums=[at for at, x in enumerate(self.donated) if x])
        return jit(in_shardings=self.shardings[0], out_shardings=list(self.shardings[1])) if self.shardings else jit()


@dataclass(frozen=True)
class Rewriter:
    liveness: Liveness
    fuse_rule: custom_rules.Fuse  # Applied to a custom derivative rule, which is traced only when it is used.

    def run(self, scope: Scope, outer: Values, inputs: Sequence[Array | None] = ()) -> Results:
        """Runs a scope on its last `inputs`. It closes over the others, which are among the `outer` values."""
        return self._run_inline(scope, dict(outer), inputs)

    def _run_inline(self, scope: Scope, values: Values, inputs: Sequence[Array | None] = ()) -> Results:
        jaxpr, needed = scope.jaxpr, self.liveness.equations[scope]

        def read(var: Var | Literal) -> Any:
            return var.val if isinstance(var, Literal) else values.get(Variable(scope, var))

        def write(variables: Sequence[Var], arrays: Sequence[Any]) -> None:
            values.update((Variable(scope, var), x) for var, x in zip(variables, arrays, strict=False))

        write(jaxpr.constvars, getattr(scope.body.jaxpr, "consts", ()))
        write(jaxpr.invars[::-1], inputs[::-1])
        closed_over = jaxpr.invars[: len(jaxpr.invars) - len(inputs)]
        write(closed_over, [_read(values, scope.outer(var)) for var in closed_over])
        last_uses = {} if scope.parent else self.liveness.last_uses(scope)  # Outside `jit`, that frees their memory.
        for equation in jaxpr.eqns:
            if id(equation) in needed:
                with context_of(equation):
                    write(equation.outvars, self._equation(scope, equation, values, list(map(read, equation.invars))))
                for var in last_uses.get(id(equation), ()):
                    values.pop(Variable(scope, var), None)
        wanted = _wanted_outputs(self.liveness, scope)
        return [read(var) if is_wanted else None for var, is_wanted in zip(jaxpr.outvars, wanted, strict=True)]

    def _equation(self, scope: Scope, equation: JaxprEqn, values: Values, operands: list[Any]) -> Results:
        if site := self.liveness.sites.get((scope, id(equation))):
            return [_replace(site, {slot: _read(values, each) for slot, each in site.slots.items()})]
        children, params = self.liveness.changed_children(scope, equation), equation.params
        if not children:
            return _bind(equation, *operands)
        if equation.primitive.name == "remat2":
            return self._checkpoint(children[0], equation, values)
        if children[0] in self.liveness.inlined:
            return self._run_inline(children[0], values)

        first, *_ = bodies = [functools.partial(self.run, child, values) for child in children]
        match equation.primitive.name:
            case "jit":
                return self._jit(children[0], equation, values, operands)
            case "scan":
                return _scan(first, equation, operands)
            case "while":
                initial = operands[params["cond_nconsts"] + params["body_nconsts"] :]
                return _while(first, bodies[1], initial, avals(children[0].jaxpr.outvars)[0].ndim)
            case "cond":
                return lax.switch(operands[0], bodies)
            case "shard_map":
                return jax.shard_map(
                    lambda *xs: first(xs),
                    mesh=params["mesh"],
                    in_specs=tuple(params["in_specs"]),
                    out_specs=list(params["out_specs"]),
                    axis_names=params["newly_manual_axes"],
                    check_vma=params["check_vma"],
                )(*operands)
            case "custom_jvp_call" | "custom_vjp_call" if not scopes.is_plain_call(equation):
                with_rule = custom_rules.BY_PRIMITIVE[equation.primitive.name]
                original = functools.partial(_bind, equation)
                return with_rule(lambda *xs: self.run(children[0], {}, xs), original, self.fuse_rule)(*operands)
        return first()

    def _jit(self, scope: Scope, equation: JaxprEqn, values: Values, operands: list[Any]) -> Results:
        """Keeps JAX's caches: a body that is rewritten in the same way is traced and compiled only once."""
        imports: dict[Variable, int] = {}
        signature = tuple(_signature(self.liveness, scope, scope, imports))
        has_shardings = scopes.has_shardings(equation)

        def body(*arrays: Array) -> Results:
            if has_shardings:  # Those belong to its own operands, so it can have no others.
                return self.run(scope, {}, arrays)
            return self.run(scope, dict(zip(imports, arrays, strict=True)))

        token = _jit_body.set(body)
        try:
            passed = operands if has_shardings else [_read(values, each) for each in imports]
            return _jitted(signature, JitOptions.of(equation))(*passed)
        finally:
            _jit_body.reset(token)

    def _checkpoint(self, scope: Scope, equation: JaxprEqn, values: Values) -> Results:
        """What a site outside reads from within, such as a bias's parts, becomes a further result."""
        outside = (site for site in self.liveness.sites.values() if scope not in site.scope.lineage())
        exported = [each for site in outside for each in site.slots.values() if scope in each.scope.lineage()]

        def body() -> tuple[Results, Results]:
            inner = dict(values)
            return self._run_inline(scope, inner), [_read(inner, each) for each in exported]

        prevent_cse = bool(np.any(equation.params["prevent_cse"]))
        results, arrays = jax.checkpoint(body, prevent_cse=prevent_cse, policy=equation.params["policy"])()
        values.update(zip(exported, arrays, strict=True))
        return results


def _read(values: Values, variable: Variable | None) -> Any:
    """None if nothing needs the variable. A literal is among the values if it was passed to a `jit`."""
    return variable and values.get(variable, variable.var.val if isinstance(variable.var, Literal) else None)


def _wanted_outputs(liveness: Liveness, scope: Scope) -> list[bool]:
    kept, parent, results = scope.body.kept_outputs, scope.parent, scope.call.outvars if scope.call else []
    return [
        at < kept or (parent is not None and liveness.is_needed(Variable(parent, results[at])))
        for at in range(len(scope.jaxpr.outvars))
    ]


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """Gives new equations the source line, the named scopes and the mesh of this one."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with source_info_util.user_context(equation.source_info.traceback, name_stack=names), equation.ctx.manager:
        yield


def _bind(equation: JaxprEqn, *operands: Array) -> Results:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def _replace(site: Site, slots: dict[int, Array]) -> Array:
    (aval,), mesh = avals(site.equation.outvars), jax.sharding.get_abstract_mesh()
    if not (mesh.manual_axes and mesh.explicit_axes):
        output, _ = meshes.by_propagation(_fused_attention, (aval.sharding.spec, None), slots, attention=site.attention)
        return meshes.varying_as([aval], output)
    # Inside `shard_map`, JAX cannot differentiate what `by_propagation` makes of the Explicit axes that are left.
    try:
        output, _ = _fused_attention(slots, site.attention)
    except Exception as error:
        if type(error).__name__ != "ShardingTypeError":  # It has no public name.
            raise
        output, _ = _fused_attention(jax.reshard(slots, jax.P()), site.attention)
    return meshes.varying_as([aval], jax.reshard(output, aval.sharding.spec))


def _fused_attention(slots: dict[int, Array], attention: call.Attention) -> tuple[Array, None]:
    return call.fused_attention(attention, slots)[0], None


def _scan(body: Callable[..., Results], equation: JaxprEqn, operands: list[Any]) -> Results:
    (constants, carries), params = scopes.scan_counts(equation), equation.params

    def step(carry: list[Array], xs: list[Array]) -> tuple[Results, Results]:
        results = body([*carry, *xs])
        return results[:carries], results[carries:]

    initial, xs = operands[constants : constants + carries], operands[constants + carries :]
    carry, ys = lax.scan(step, initial, xs, length=params["length"], reverse=params["reverse"], unroll=params["unroll"])
    return [*carry, *ys]


def _while(condition: Callable[..., Results], body: Callable[..., Results], initial: list[Array], rank: int) -> Results:
    """`rank` is that of the condition. Under `vmap`, each example has its own, and stops changing when that fails."""

    def step(carry: list[Array]) -> Results:
        if not rank:
            return body(carry)
        (is_running,) = condition(carry)
        masks = (lax.broadcast_in_dim(is_running, x.shape, range(rank)) for x in carry)
        return list(map(lax.select, masks, body(carry), carry))

    return lax.while_loop(lambda carry: jnp.any(condition(carry)[0]), step, initial)


def _signature(liveness: Liveness, scope: Scope, top: Scope, imports: dict[Variable, int]) -> Iterator[Hashable]:
    """Yields all that decides how `scope` is rewritten. It numbers in `imports` what is read from outside `top`."""

    def identify(variable: Variable) -> Hashable:
        if top not in variable.scope.lineage():
            return imports.setdefault(variable, len(imports))
        calls = itertools.takewhile(lambda each: each is not top, variable.scope.lineage())
        return (*(id(each.call) for each in calls), id(variable.var))

    needed = liveness.variables[scope]
    yield scope.jaxpr, frozenset(needed), tuple(_wanted_outputs(liveness, scope))
    if scope is top:
        yield tuple(identify(outer) for var in scope.jaxpr.invars if var in needed and (outer := scope.outer(var)))
    for equation in scope.jaxpr.eqns:
        if id(equation) in liveness.equations[scope]:
            if site := liveness.sites.get((scope, id(equation))):
                yield id(equation), site.attention, tuple(map(identify, site.slots.values()))
            for child in liveness.changed_children(scope, equation):
                yield from _signature(liveness, child, top, imports)


# The body of the `jit` that is being called. No cache may hold it, since it refers to the caller's arrays.
_jit_body: contextvars.ContextVar[Callable[..., Results]] = contextvars.ContextVar("jit_body")


@functools.lru_cache(64)
def _jitted(signature: Hashable, options: JitOptions) -> Callable[..., Results]:
    return options.jit(lambda *arrays: _jit_body.get()(*arrays))
