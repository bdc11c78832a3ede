"""The SASS instructions that a warp executes in one iteration of a kernel's main loop."""

import collections
import itertools
from dataclasses import dataclass

from support.cuda import sass


@dataclass(frozen=True)
class Step:
    """One iteration of the main loop, which is taken to be the shortest loop with a tensor-core instruction."""

    full: list[sass.Instruction]  # The shortest path that runs every GEMM: the one that an unmasked tile takes.
    loop: list[sass.Instruction]  # The whole loop, including the masking code for edge tiles.

    @classmethod
    def from_kernel(cls, kernel, least_products=1):
        """Where warpgroups run different loops, `least_products` selects the one with so many instructions of GEMMs."""
        instructions, labels = sass.parse(sass.disassemble(kernel.cubin))
        successors = sass.successors_in(instructions, labels)
        products = [at for at, each in enumerate(instructions) if each.family in ("HMMA", "HGMMA")]
        loops = (range(to, at + 1) for at, targets in enumerate(successors) for to in targets if to <= at)
        loop = min(
            (
                loop
                for loop in loops
                if sum(at in loop for at in products) >= least_products and _is_cycle(successors, loop)
            ),
            key=len,
        )
        inside = [at for at in products if at in loop]
        path = [at for pair in itertools.pairwise([*inside, inside[0]]) for at in _shortest_path(successors, *pair)]
        return cls([instructions[at] for at in path], [instructions[at] for at in loop])


def count(instructions, *families):
    return sum(instruction.family in families for instruction in instructions)


def _is_cycle(successors, loop):
    """Whether a backward jump closes a real loop. Code that ptxas has moved out of line also jumps backwards."""
    inner = [[to for to in targets if to in loop] for targets in successors]
    return _shortest_path(inner, loop[0], loop[-1]) is not None


def _shortest_path(successors, start, end):
    """The indices of the instructions from `start` up to but excluding `end`, or None if there is no path."""
    came_from, pending = {}, collections.deque([start])
    while pending and end not in came_from:
        at = pending.popleft()
        for to in successors[at] if at < len(successors) else ():
            if to not in came_from:
                came_from[to] = at
                pending.append(to)
    if end not in came_from:
        return None
    path = [came_from[end]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    return path[::-1]
