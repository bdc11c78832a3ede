"""Times several functions in interleaved samples."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

import jax

Key = TypeVar("Key")

_SAMPLE_SECONDS = 0.03
_MIN_SAMPLES, _MAX_SAMPLES = 3, 31
_PAUSE_SECONDS = 0.01  # A thread pool spins for a while after its work, on cores that the next contender needs.


class Work(NamedTuple):
    start: Callable[[], object]  # Makes one call, and may return before the device is done.
    wait: Callable[..., object] = jax.block_until_ready  # Takes a call's result, and waits for the device.
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # Entered outside the timed region.


def sample(work: Work, calls: int, on_cpu: bool) -> float:
    """Returns seconds per call. On an accelerator it waits only at the end, so that dispatch overlaps with the work."""
    if on_cpu:
        time.sleep(_PAUSE_SECONDS)
    with work.context():
        begin = time.perf_counter()
        for call in range(calls):
            started = work.start()
            if on_cpu or call == calls - 1:
                work.wait(started)
            del started  # Its results' memory can then serve the next call.
        return (time.perf_counter() - begin) / calls


def interleave(
    works: Mapping[Key, tuple[Work, float]],
    on_cpu: bool,
    failures: dict[Key, Exception],
    progress: Callable[[list[Key]], Iterable[Key]] = iter,
) -> dict[Key, list[float]]:
    """Samples each (work, seconds) for about that long. The works must be warmed up. Errors go into `failures`.

    Slow works get fewer samples. Each work's samples are spread evenly over the whole run, so that a drift in the
    machine's speed affects all alike. `progress` may wrap the schedule in a progress bar.
    """
    samples: dict[Key, list[float]] = {key: [] for key in works}
    calls = dict.fromkeys(works, 1)

    def turns() -> Iterator[Key]:
        yield from works  # The first sample of each work shows how many fit its time.
        schedule = []
        for order, key in enumerate(key for key in works if key not in failures):
            (first,) = samples[key]
            count = round(min(max(works[key][1] / (first * calls[key]), _MIN_SAMPLES), _MAX_SAMPLES)) - 1
            # Works that are due at the same time reverse their order each round.
            schedule += [((turn + 0.5) / count, order * (-1) ** turn, key) for turn in range(count)]
        yield from progress([key for *_, key in sorted(schedule, key=lambda turn: turn[:2])])

    for key in turns():
        if key not in failures:
            try:
                # A short sample would time the wait for the device. One that was delayed may have seemed long enough.
                while (seconds := sample(works[key][0], calls[key], on_cpu)) * calls[key] < _SAMPLE_SECONDS / 2:
                    calls[key] = math.ceil(_SAMPLE_SECONDS / seconds)
                samples[key].append(seconds)
            except Exception as error:
                failures[key] = error.with_traceback(None)  # The traceback's frames hold device memory.
    return {key: taken for key, taken in samples.items() if key not in failures}


def paired_ratio(first: Callable[[], object], second: Callable[[], object], pairs: int = 25) -> float:
    """The time of `first` over that of `second`, as the median of adjacent samples. Each returns JAX arrays."""
    works, on_cpu = (Work(first), Work(second)), jax.default_backend() == "cpu"
    seconds = [sample(work, 1, on_cpu) for work in (*works, works[1])][-1]  # The first calls compile.
    calls = math.ceil(_SAMPLE_SECONDS / seconds)
    return statistics.median(sample(works[0], calls, on_cpu) / sample(works[1], calls, on_cpu) for _ in range(pairs))
