"""What a warp executes in one step of a kernel's walk, from its SASS."""

import collections
import itertools
from dataclasses import dataclass

from support.cuda import sass


@dataclass(frozen=True)
class Step:
    """The main loop is the shortest that has a matrix product."""

    full: list[sass.Instruction]  # The shortest way round it that makes every product: that of a tile with no edge.
    loop: list[sass.Instruction]  # All of it, with the code for edge tiles.

    @classmethod
    def of(cls, kernel):
        instructions, labels = sass.parse(sass.disassemble(kernel.cubin))
        successors = sass.successors_in(instructions, labels)
        products = [at for at, each in enumerate(instructions) if each.family in ("HMMA", "HGMMA")]
        loops = (range(to, at + 1) for at, targets in enumerate(successors) for to in targets if to <= at)
        loop = min(
            (loop for loop in loops if any(at in loop for at in products) and _is_cycle(successors, loop)), key=len
        )
        inside = [at for at in products if at in loop]
        way = [at for pair in itertools.pairwise([*inside, inside[0]]) for at in _shortest_way(successors, *pair)]
        return cls([instructions[at] for at in way], [instructions[at] for at in loop])


def count(instructions, *families):
    return sum(instruction.family in families for instruction in instructions)


def _is_cycle(successors, loop):
    """Code that ptxas has moved out of line also jumps backwards, but no short way leads from there to it again."""
    inner = [[to for to in targets if to in loop] for targets in successors]
    return _shortest_way(inner, loop[0], loop[-1]) is not None


def _shortest_way(successors, start, end):
    """Without `end`; None if there is no way."""
    came_from, pending = {}, collections.deque([start])
    while pending and end not in came_from:
        at = pending.popleft()
        for to in successors[at] if at < len(successors) else ():
            if to not in came_from:
                came_from[to] = at
                pending.append(to)
    if end not in came_from:
        return None
    way = [came_from[end]]
    while way[-1] != start:
        way.append(came_from[way[-1]])
    return way[::-1]
