"""Times candidate tiles of the Hopper kernels, and prints the TABLE of sm90_tiles.py with the fastest.

All candidates are compiled first, on every core, and those that do not fit, spill or serialise wgmma are dropped. The
rest must agree with the mma.sync kernels. Each is timed with and without a causal mask, and ranked by the product.
"""

import argparse
import contextlib
import functools
import itertools
import math
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax

import jax_attn
from jax_attn._backends.cuda.sm90 import Sm90
from jax_attn._backends.cuda.sm90_tiles import TABLE, Backward, Forward, Tuning
from jax_attn._tools import mismatch
from jax_attn._tools.bench import timing
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import launches_of, problem_of


class Candidate(NamedTuple):
    dims: tuple[int, int]
    column: str  # A field of `Tuning`.
    choice: Forward | Backward

    def calls(self, length: int, tokens: int, width: int) -> list[SampleCall]:
        """Segment ids stand for the options that need the small tiles."""
        sizes = {"batch": tokens // length, "query_length": length, "heads": max(1, width // self.dims[0])}
        more = ("segments",) * self.column.startswith("small")
        return [
            SampleCall(**sizes, head_dim=self.dims[0], value_head_dim=self.dims[1], options=more + causal)
            for causal in [(), ("causal",)]
        ]

    @contextlib.contextmanager
    def in_table(self) -> Iterator[None]:
        row = TABLE[self.dims]
        TABLE[self.dims] = row._replace(**{self.column: self.choice})
        jax.clear_caches()
        try:
            yield
        finally:
            TABLE[self.dims] = row


def candidates(dims: tuple[int, int], column: str) -> list[Candidate]:
    """The present choice, and those that differ from it in the tile's size or else in its schedule."""
    now = getattr(TABLE[dims], column)
    if isinstance(now, Forward):
        sizes = itertools.product((128, 192), range(max(32, now.keys - 32), now.keys + 49, 16))
        schedules = itertools.product((False, True), (False, True), (2, 3))
        others = [now._replace(queries=queries, keys=keys) for queries, keys in sizes]
        others += [Forward(now.queries, now.keys, *schedule) for schedule in schedules]
    else:
        others = [Backward(*size, stages) for size in [(128, 128), (64, 128), (64, 64)] for stages in (2, 3)]
    return [Candidate(dims, column, choice) for choice in dict.fromkeys([now, *others])]


def flaw(candidate: Candidate, **sizes: int) -> str | None:
    """Why it is not worth timing. Compiling leaves its kernels in the disk cache."""
    with candidate.in_table():
        for call in candidate.calls(**sizes):
            is_backward = "backward" in candidate.column
            kernel = Sm90.backward_kernel if is_backward else Sm90.forward_kernel
            problem = problem_of(call, "sm_90a")
            if not kernel.is_valid(problem, next(iter(kernel.candidates(problem)))):
                return "does not fit"
            try:
                launch = launches_of(call, "sm_90a")[is_backward]
            except (RuntimeError, ValueError):
                return "cannot be built"
            if launch.kernel.spill_bytes or launch.kernel.advisories:
                return "spills or serialises"
    return None


def work_for(call: SampleCall, column: str, implementation: str) -> Callable[[], Any]:
    """One pass, compiled with the tiles that are now in the table."""
    options = call.arguments() | {"implementation": implementation}
    arrays = [options.pop(name) for name in ("query", "key", "value")]
    attend = functools.partial(jax_attn.dot_product_attention, **options)
    if "forward" in column:
        return functools.partial(jax.jit(attend).lower(*arrays).compile(), *arrays)
    arguments = jax.jit(lambda *arrays: jax.vjp(attend, *arrays))(*arrays)
    pull = jax.jit(lambda d_output, pull_back: pull_back(d_output))
    return functools.partial(pull.lower(*arguments).compile(), *arguments)


def seconds_of(group: Sequence[Candidate], seconds: float, **sizes: int) -> dict[Candidate, float]:
    """For those candidates of one cell of the table that give right results: the geometric mean over their calls."""

    def one_head(work: Callable[[], Any]) -> list[Any]:
        return jax.device_get([x[-1, :, -1] for x in jax.tree.leaves(work())])

    calls, column = group[0].calls(**sizes), group[0].column
    expected = [one_head(work_for(call, column, "cuda_sm80")) for call in calls]
    found = {}
    for candidate in group:
        with candidate.in_table():
            works = [work_for(call, column, "cuda_sm90") for call in calls]
        pairs = zip(itertools.chain(*map(one_head, works)), itertools.chain(*expected), strict=True)
        if max(mismatch.relative_error(*pair) for pair in pairs) > mismatch.tolerance("bfloat16", "cuda"):
            print(f"  {candidate.choice}: WRONG RESULT", flush=True)
            continue
        timed = {at: (timing.Work(work, jax.block_until_ready), seconds) for at, work in enumerate(works)}
        samples = timing.interleave(timed, False, failures := {})
        for error in failures.values():
            raise error
        found[candidate] = statistics.geometric_mean(map(statistics.median, samples.values()))
        print(f"  {candidate.choice}: {found[candidate] * 1e3:.3f} ms", flush=True)
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    rows = {"/".join(map(str, dims)): dims for dims in TABLE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=["128/128", "64/64", "192/128", "256/256"])
    parser.add_argument("--columns", nargs="+", choices=Tuning._fields, default=["forward", "backward"])
    parser.add_argument("--length", type=int, choices=[128 << n for n in range(8)], default=4096)
    parser.add_argument("--tokens", type=int, default=16384, help="of each call: its batch times its length")
    parser.add_argument("--width", type=int, default=2048, help="of each call: its heads times its head dim")
    parser.add_argument("--seconds", type=float, default=0.15, help="to time each candidate on each call")
    parser.add_argument("--compile-only", action="store_true", help="list the candidates; this needs no GPU")
    flags = parser.parse_args(arguments)
    if flags.tokens < flags.length:
        parser.error(f"--tokens must be at least --length, which is {flags.length}")
    sizes = {"length": flags.length, "tokens": flags.tokens, "width": flags.width}

    groups = [candidates(rows[row], column) for row in flags.rows for column in flags.columns]
    everyone = list(itertools.chain(*groups))
    with ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn"), initializer=_leave_the_gpu_alone
    ) as processes:
        flaws = dict(zip(everyone, processes.map(functools.partial(flaw, **sizes), everyone), strict=True))

    best = dict(TABLE)
    for group in groups:
        dims, column, _ = group[0]
        print(dims, column)
        for candidate in group:
            if flaws[candidate] or flags.compile_only:
                print(f"  {candidate.choice}: {flaws[candidate] or 'compiles'}")
        if not flags.compile_only:
            times = seconds_of([c for c in group if not flaws[c]] or group[:1], flags.seconds, **sizes)
            winner = min(group, key=lambda candidate: times.get(candidate, math.inf))
            best[dims] = best[dims]._replace(**{column: winner.choice})
    if not flags.compile_only:
        print("TABLE = {")
        for dims, row in best.items():
            print(f"    {dims}: Tuning({', '.join(f'{type(choice).__name__}{tuple(choice)}' for choice in row)}),")
        print("}")


def _leave_the_gpu_alone() -> None:
    jax.config.update("jax_platforms", "cpu")


if __name__ == "__main__":
    main()
