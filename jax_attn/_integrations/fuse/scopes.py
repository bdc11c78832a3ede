"""Navigates a jaxpr and those nested in it, such as the bodies of `jit`, `scan` and `checkpoint`."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import Sharding

from jax_attn._mods.jaxprs import CALLS, CUSTOM_RULE_CALLS, avals, is_from_jax, open_jaxpr

# JAX's own functions with a `custom_jvp`, whose rule is just their true derivative.
_ORDINARY_RULES = ("_softmax", "_logsumexp_impl")


class Body(NamedTuple):
    """A jaxpr that an equation runs."""

    jaxpr: Jaxpr | ClosedJaxpr
    # The inputs that are always equal to an operand of the equation, by number. A body can close over those instead.
    closure: Mapping[int, int]
    kept_outputs: int = 0  # So many of the first outputs are needed, even if the equation's results are not.
    has_results: bool = True  # Whether its outputs are the equation's results.


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries. JAX's parameters for these differ between its versions."""
    body = open_jaxpr(equation.params["jaxpr"])

    def count_unstacked(outer: list, inner: list) -> int:
        return sum(a.ndim == b.ndim for a, b in zip(avals(outer), avals(inner), strict=True))

    carries = count_unstacked(equation.outvars, body.outvars)
    return count_unstacked(equation.invars, body.invars) - carries, carries


def bodies_of(equation: JaxprEqn) -> list[Body]:
    """The bodies of an equation that rewrite.py can build anew. Empty for all others."""
    name, params, operands = equation.primitive.name, equation.params, len(equation.invars)

    def closure(count: int, first_operand: int = 0) -> dict[int, int]:
        return {at: first_operand + at for at in range(count)}

    if params.get("differentiated"):  # The backward pass of a `checkpoint`, which no public function builds.
        return []
    if name in CALLS:
        return [Body(params[CALLS[name]], {} if has_shardings(equation) else closure(operands))]
    if name in CUSTOM_RULE_CALLS:
        if _has_ordinary_rule(equation):
            return [Body(params["call_jaxpr"], closure(operands))]
        return [Body(params["call_jaxpr"], {}, len(equation.outvars))]
    match name:
        case "scan":
            constants, carries = scan_counts(equation)
            return [Body(params["jaxpr"], closure(constants), carries)]
        case "while":
            return [
                Body(params["cond_jaxpr"], closure(params["cond_nconsts"]), 1, has_results=False),
                Body(params["body_jaxpr"], closure(params["body_nconsts"], params["cond_nconsts"]), operands),
            ]
        case "cond" if "branches_platforms" not in params:
            return [Body(branch, closure(operands - 1, 1)) for branch in params["branches"]]
        case "shard_map":
            return [Body(params["jaxpr"], {}, len(equation.outvars))]
    return []


def has_shardings(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` that was given `in_shardings` or `out_shardings`."""
    shardings = (*equation.params.get("in_shardings", ()), *equation.params.get("out_shardings", ()))
    return any(isinstance(each, Sharding) for each in shardings)


def has_symbolic_shape(aval: object) -> bool:
    return any(map(jax.export.is_symbolic_dim, getattr(aval, "shape", ())))


def function_name(equation: JaxprEqn) -> str:
    """The name of the function that a call was traced from, if that is one of JAX's own."""
    jaxpr = equation.params.get("call_jaxpr") or equation.params.get("jaxpr")
    return open_jaxpr(jaxpr).debug_info.func_name if jaxpr is not None and is_from_jax(jaxpr) else ""


def _has_ordinary_rule(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "custom_jvp_call" and function_name(equation) in _ORDINARY_RULES


def is_plain_call(equation: JaxprEqn) -> bool:
    """Whether running the equation's body in its place gives the same results, shardings and derivatives."""
    is_call = equation.primitive.name in CALLS and not equation.params.get("differentiated")
    return (is_call and not has_shardings(equation)) or _has_ordinary_rule(equation)


class Scope:
    """One place in the program where a jaxpr runs. A function that is called twice has two scopes."""

    def __init__(self, body: Body, parent: "Scope | None" = None, call: JaxprEqn | None = None) -> None:
        self.body, self.jaxpr, self.parent, self.call = body, open_jaxpr(body.jaxpr), parent, call
        self._children: dict[int, list[Scope]] = {}

    @functools.cached_property
    def producers(self) -> dict[Var, JaxprEqn]:
        return {var: equation for equation in self.jaxpr.eqns for var in equation.outvars}

    @functools.cached_property
    def _operands(self) -> dict[Var, Var | Literal]:
        closure = self.body.closure.items()
        return {self.jaxpr.invars[inner]: self.call.invars[outer] for inner, outer in closure} if self.call else {}

    def children(self, equation: JaxprEqn) -> list["Scope"]:
        if id(equation) not in self._children:
            self._children[id(equation)] = [Scope(body, self, equation) for body in bodies_of(equation)]
        return self._children[id(equation)]

    def known_children(self, equation: JaxprEqn) -> list["Scope"]:
        """Empty unless `children` has been asked for."""
        return self._children.get(id(equation), [])

    def outer(self, var: Var) -> "Variable | None":
        """The operand that an input of the jaxpr always equals, if there is one."""
        return Variable(self.parent, self._operands[var]) if self.parent and var in self._operands else None

    def equation_leading_to(self, scope: "Scope", equation: JaxprEqn) -> JaxprEqn:
        """The equation of this scope that runs one of `scope`, which is this one or is nested in it."""
        return next((each.call for each in scope.lineage() if each.parent is self and each.call), equation)

    def lineage(self) -> Iterator["Scope"]:
        """This scope, and then each that encloses it."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


class Variable(NamedTuple):
    scope: Scope
    var: Var | Literal

    def __hash__(self) -> int:
        return hash((self.scope, id(self.var)))  # A literal has no hash.

    @property
    def aval(self) -> ShapedArray:
        return avals([self.var])[0]

    @property
    def producer(self) -> JaxprEqn | None:
        return None if isinstance(self.var, Literal) else self.scope.producers.get(self.var)
