"""Measures groups of cases: compiles, checks, and then times."""

import math
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax

from jax_attn._core.verification import comparison
from jax_attn._core.verification.check import is_out_of_memory
from jax_attn._tools import machine
from jax_attn._tools.bench import timing
from jax_attn._tools.bench.case import Case
from jax_attn._tools.bench.contenders import Lineup, takes_part
from jax_attn._tools.bench.inputs import Inputs
from jax_attn._tools.bench.report import OURS, Report, Result, Row, Status
from jax_attn._tools.bench.suites import Group
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import Trial

_CEILING_SECONDS = 0.3


def default_memory_limit() -> float:
    """On a CPU it is half the RAM, since Linux kills a process that takes too much where a GPU would raise."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats.get("bytes_limit", math.inf)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2


@dataclass
class Runner:
    report: Report  # Grows with each measurement.
    lineup: Lineup
    seconds: float  # The sampling time for each contender and case.
    memory_limit: float

    @property
    def _on_cpu(self) -> bool:
        return self.report.platform == "cpu"

    def measure(self, suite: str, group: Group) -> None:
        """Adds a row for each case."""
        names = [name for name in self.lineup.contenders if takes_part(name, suite, group)]
        inputs = {case: Inputs(case) for case in group.cases}
        with ThreadPoolExecutor(machine.cores()) as pool:
            trials = {(c, name): pool.submit(self.lineup.contenders[name], inputs[c]) for c in inputs for name in names}

        results: dict[tuple[Case, str], Result] = {}
        works: dict[tuple[Case, str] | int, tuple[Work, float]] = {}
        for (case, name), trial in trials.items():
            try:
                results[case, name], work = self._check(case, trial.result(), group.timed)
                works |= {(case, name): (work, self.seconds)} if work else {}
            except Exception as error:
                results[case, name] = _failure(name, error)

        moves_bytes, first = suite in ("decode", "serving"), group.cases[0]
        amount, ceilings = self._ceilings(first.dtype, moves_bytes) if works else (0, [])
        works |= {at: (work, min(self.seconds, _CEILING_SECONDS)) for at, work in enumerate(ceilings)}
        failures: dict[tuple[Case, str] | int, Exception] = {}
        samples = timing.interleave(works, self._on_cpu, failures)
        for key in results:
            if key in failures:
                results[key] = _failure(key[1], failures[key])
            elif key in samples:
                results[key].seconds = [_four_digits(sample) for sample in samples[key]]

        # Take the faster framework's ceiling, since a low one would flatter everyone. CPU devices share their cores.
        devices = 1 if self._on_cpu else first.data_shards * first.model_shards
        rates = [devices * amount / statistics.median(samples[at]) for at in range(len(ceilings)) if at in samples]
        baseline = len(self.report.rows)
        self.report.rows += [
            Row(
                suite=suite,
                case=case,
                flop=case.flop(),
                bytes=case.forward_bytes() if moves_bytes else None,
                ceiling=_four_digits(max(rates)) if rates else None,
                baseline=None if case is first else baseline,
                results={name: results[case, name] for name in names},
            )
            for case in group.cases
        ]

    def _ceilings(self, dtype: str, moves_bytes: bool) -> tuple[int, list[Work]]:
        """Returns a number of bytes or FLOP, and for each framework a copy or a matrix product of that size."""
        if moves_bytes:
            size = 128 << 20 if self._on_cpu else 512 << 20
            amount, works = 2 * size, [framework.copy(size) for framework in self.lineup.frameworks]
        else:
            size = 8192 if not self._on_cpu else 1024 if machine.cores() <= 4 else 4096
            amount, works = 2 * size**3, [framework.matrix_product(size, dtype) for framework in self.lineup.frameworks]
        for work in works:
            work.wait(work.start())
        return amount, works

    def _check(self, case: Case, trial: Trial, timed: bool) -> tuple[Result, Work | None]:
        """Returns the result without timings, and the work to time if it ran correctly."""
        result = Result("ok", trial.note, **trial.memory._asdict())
        if not timed:
            return result, None
        if (needed := result.memory or 0) > self.memory_limit:
            result.status = "out of memory"
            result.note = f"it needs {needed / 2**30:.3g} GiB, and the limit is {self.memory_limit / 2**30:.3g}"
            return result, None
        error, work, memory = trial.check()
        result.temporary_bytes, result.result_bytes = memory or trial.memory
        result.error = _four_digits(error) if math.isfinite(error) else None
        # A model's gradients also carry the roundings of all its other layers.
        allowed = comparison.tolerance(case.dtype, self.report.platform) * (4 if case.task == "training step" else 1)
        if error > allowed:
            result.status, result.note = "wrong", f"its error is {error:.1e}, and {allowed:.1e} is allowed"
            return result, None
        return result, work


def _four_digits(value: float) -> float:
    return float(f"{value:.4g}")


def _failure(name: str, error: Exception) -> Result:
    """Peers refuse with any type of error. jax_attn promises NotImplementedError, so any other is a failure."""
    text = " ".join(str(error).split())
    status: Status = "refused" if name != OURS or isinstance(error, NotImplementedError) else "failed"
    if is_out_of_memory(error):
        status = "out of memory"
    return Result(status, (text if name == OURS else text[:200]) or type(error).__name__)
