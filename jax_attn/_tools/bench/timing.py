"""Takes interleaved samples of several pieces of work."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

Key = TypeVar("Key")

_SAMPLE_SECONDS = 0.03
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 31
_PAUSE_SECONDS = 0.01  # A thread pool spins for a while after its work, on cores that the next contender needs.


class Work(NamedTuple):
    start: Callable[[], Any]  # One call, which may return before the device is done.
    wait: Callable[[Any], Any]  # Returns when that call, and all before it, are done.
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # Entered outside the timed part.


def sample(work: Work, calls: int, on_cpu: bool) -> float:
    """Seconds a call. An accelerator is waited for only at the end, so that dispatch hides behind its work."""
    if on_cpu:
        time.sleep(_PAUSE_SECONDS)
    with work.setting():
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
    shown: Callable[[list[Key]], Iterable[Key]] = iter,
) -> dict[Key, list[float]]:
    """Samples each work, which has run before, for about its seconds. One that raises goes into `failures` instead.

    Slow works get fewer samples. Each one's are spread evenly over the whole time, so a drift touches all alike.
    `shown` may wrap the turns in a progress bar.
    """
    samples: dict[Key, list[float]] = {key: [] for key in works}
    calls = dict.fromkeys(works, 1)

    def turns() -> Iterator[Key]:
        yield from works  # One call of each tells how many make a sample.
        schedule = []
        for order, key in enumerate(key for key in works if key not in failures):
            (first,) = samples[key]
            calls[key] = math.ceil(_SAMPLE_SECONDS / first)
            count = round(min(max(works[key][1] / (first * calls[key]), _FEWEST_SAMPLES), _MOST_SAMPLES))
            if calls[key] == 1:
                count -= 1
            else:
                samples[key].clear()
            # Works that tie swap their order each round.
            schedule += [((turn + 0.5) / count, order * (-1) ** turn, key) for turn in range(count)]
        yield from shown([key for *_, key in sorted(schedule, key=lambda turn: turn[:2])])

    for key in turns():
        if key not in failures:
            try:
                samples[key].append(sample(works[key][0], calls[key], on_cpu))
            except Exception as error:
                failures[key] = error.with_traceback(None)  # Its frames hold device memory.
    return {key: taken for key, taken in samples.items() if key not in failures}
