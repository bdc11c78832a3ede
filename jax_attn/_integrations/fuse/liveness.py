"""Works out what the program still needs once some sites are replaced."""

from collections import defaultdict
from collections.abc import Iterable

from jax.extend.core import JaxprEqn, Literal, Var

from jax_attn._integrations.fuse.scopes import Scope, Variable
from jax_attn._integrations.fuse.sites import Site


class Liveness:
    """The variables that are needed, in the scopes that change. The other scopes run as they are."""

    def __init__(self, root: Scope, sites: Iterable[Site]) -> None:
        self.sites = {(site.scope, id(site.equation)): site for site in sites}
        # A call with a site in it is built anew. One that only holds part of a site is inlined.
        self.rebuilt = {scope for site in self.sites.values() for scope in site.scope.lineage()} | {root}
        parts = (x.scope for site in self.sites.values() for x in (*site.slots.values(), *site.replaced))
        self.inlined = {scope for part in parts for scope in part.lineage()} - self.rebuilt
        self.variables: dict[Scope, set[Var]] = defaultdict(set)
        self.equations: dict[Scope, set[int]] = defaultdict(set)  # By their ids.

        self._pending: list[Variable] = []
        self._enter(root, len(root.jaxpr.outvars))
        while self._pending:
            self._need(self._pending.pop())

    def is_needed(self, variable: Variable) -> bool:
        return not isinstance(variable.var, Literal) and variable.var in self.variables[variable.scope]

    def last_uses(self, root: Scope) -> dict[int, list[Var]]:
        """By the id of each of the root's equations, the variables that no later one needs."""
        reads: dict[int, list[Var | Literal]] = defaultdict(list)
        for site in self.sites.values():
            equation = root.equation_leading_to(site.scope, site.equation)
            reads[id(equation)] += (var for scope, var in site.slots.values() if scope is root)
        last = {
            var: id(equation)
            for equation in root.jaxpr.eqns
            if id(equation) in self.equations[root]
            for var in (*equation.invars, *reads[id(equation)])
            if not isinstance(var, Literal)
        }
        outputs, ending = {var for var in root.jaxpr.outvars if not isinstance(var, Literal)}, defaultdict(list)
        for var in last.keys() - outputs:
            ending[last[var]].append(var)
        return ending

    def changed_children(self, scope: Scope, equation: JaxprEqn) -> list[Scope]:
        """All scopes of a call, if any of them changes."""
        children = scope.known_children(equation)
        return children if any(each in self.rebuilt or each in self.inlined for each in children) else []

    def _enter(self, scope: Scope, outputs: int) -> None:
        self._pending += (Variable(scope, var) for var in scope.jaxpr.outvars[:outputs])
        for equation in scope.jaxpr.eqns if scope.jaxpr.effects else ():
            if equation.effects:
                self._run(scope, equation)

    def _need(self, variable: Variable) -> None:
        scope, var = variable
        if isinstance(var, Literal) or var in self.variables[scope]:
            return
        self.variables[scope].add(var)
        if scope.parent and scope.call:
            self._run(scope.parent, scope.call)
        if (equation := scope.producers.get(var)) is None:
            self._pending += filter(None, [scope.outer(var)])
            return
        self._run(scope, equation)
        for child in self.changed_children(scope, equation):
            if child.body.has_results:
                self._pending.append(Variable(child, child.jaxpr.outvars[equation.outvars.index(var)]))

    def _run(self, scope: Scope, equation: JaxprEqn) -> None:
        if id(equation) in self.equations[scope]:
            return
        self.equations[scope].add(id(equation))
        if scope.parent and scope.call:
            self._run(scope.parent, scope.call)
        if site := self.sites.get((scope, id(equation))):
            self._pending += site.slots.values()
            return
        children = self.changed_children(scope, equation)
        closed_over = {operand for child in children for operand in child.body.closure.values()}
        self._pending += (Variable(scope, var) for at, var in enumerate(equation.invars) if at not in closed_over)
        for child in children:
            self._enter(child, child.body.kept_outputs)
