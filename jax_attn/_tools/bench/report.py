"""What a run measured, and its JSON form. That is a stored format: see docs/reference/formats.md.

A field may be added, with a default. Any other change needs a new `VERSION`, and code in `load` for the old ones.
"""

import dataclasses
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jax_attn._backends.cuda.cache import write_atomically
from jax_attn._problem import Layout
from jax_attn._tools.bench.case import DTYPES, Case

FORMAT, VERSION = "jax_attn.bench", 1
OURS = "jax_attn"

Status = Literal["ok", "refused", "out of memory", "wrong", "failed"]


@dataclass
class Result:
    """The measurements of one contender on one case."""

    status: Status
    note: str = ""  # Why there are no timings, or else which implementation ran.
    seconds: list[float] = field(default_factory=list)  # The time of one call, in each sample.
    error: float | None = None  # See `comparison.relative_error`; None if it was not checked or not finite.
    temporary_bytes: int | None = None
    result_bytes: int | None = None

    @property
    def median(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds else None

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        low, middle, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2 / middle

    @property
    def memory(self) -> int | None:
        return None if self.temporary_bytes is None else self.temporary_bytes + (self.result_bytes or 0)


@dataclass
class Row:
    suite: str
    case: Case
    flop: int
    bytes: int | None  # Set where memory bandwidth, and not arithmetic, is the limit.
    ceiling: float | None  # The `rate` of a plain matrix product or copy on all the devices, timed alongside.
    baseline: int | None  # The index of the row that this one was interleaved with, to be compared with it.
    results: dict[str, Result]

    def rate(self, contender: str) -> float | None:
        """Bytes a second if the row has `bytes`, and otherwise FLOP a second."""
        median = self.results[contender].median if contender in self.results else None
        return median and (self.bytes or self.flop) / median

    def share(self, contender: str) -> float | None:
        """The contender's rate as a fraction of the ceiling."""
        rate = self.rate(contender)
        return rate / self.ceiling if rate and self.ceiling else None

    def speed_up(self, peer: str) -> float | None:
        """How many times as fast as the peer jax_attn is."""
        ours, theirs = self.rate(OURS), self.rate(peer)
        return ours / theirs if ours and theirs else None


@dataclass
class Report:
    created: str
    command: str
    platform: str
    hardware: str
    versions: dict[str, str]
    absent: dict[str, str] = field(default_factory=dict)  # Peers that could not take part, and why.
    rows: list[Row] = field(default_factory=list)

    def suites(self) -> dict[str, list[Row]]:
        return {name: [row for row in self.rows if row.suite == name] for name in (row.suite for row in self.rows)}

    def save(self, path: Path) -> None:
        """Writes one line for each row, so that the file can be read and diffed."""
        content = dataclasses.asdict(self)
        for row in content["rows"]:
            row["case"] |= row["case"].pop("layout").keywords
        rows = ",\n".join(json.dumps(row, allow_nan=False) for row in content.pop("rows"))
        head = json.dumps({"format": FORMAT, "version": VERSION} | content, indent=1).removesuffix("\n}")
        text = f'{head},\n "rows": [\n{rows}\n]}}\n'
        if is_stream(path):
            path.write_text(text)
        else:
            write_atomically(path.resolve(), text.encode())  # An interruption must not cost the cases saved so far.


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which is written into and never replaced."""
    return path.is_fifo() or path.is_char_device()


def load(path: Path) -> Report:
    """Raises ValueError if the file is not a report, or has a later format. Unknown fields are ignored."""
    import msgspec  # Imported here, so that a machine without it can still measure.

    try:
        content = msgspec.json.decode(path.read_text(encoding="utf-8-sig"))
        header = msgspec.convert(content, _Header)
        if header.format != FORMAT:
            raise ValueError(f"its `format` is {header.format!r}")
        if header.version <= VERSION:
            if "rows" not in content:
                raise ValueError("it has no `rows`")
            report = msgspec.convert(content, Report)
            for at, (row, stored) in enumerate(zip(report.rows, content["rows"], strict=True)):
                for name, holds, need in _rules(row, len(report.rows)):
                    if not holds:
                        raise ValueError(f"`rows[{at}].{name}` must {need}")
                row.case = dataclasses.replace(row.case, layout=_layout_of(stored["case"], f"rows[{at}].case"))
            return report
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(
            f"{path} is not a file that `bench --json` wrote: {error}. Mend it, or run `bench --json` again."
        ) from None
    raise ValueError(
        f"{path} has format version {header.version}, and this release reads up to {VERSION}. Upgrade jax_attn."
    )


@dataclass
class _Header:
    """The fields that every version has."""

    format: str
    version: int


def _layout_of(case: dict[str, object], name: str) -> Layout:
    """A case's layout is stored as the keyword arguments that select it. A missing one is false."""
    for layout in Layout:
        if all(case.get(keyword, False) is value for keyword, value in layout.keywords.items()):
            return layout
    raise ValueError(f"`{name}` must have booleans for `time_major` and `heads_first`, and at most one that is true")


def _rules(row: Row, count: int) -> Iterator[tuple[str, bool, str]]:
    """Yields (field, whether it is valid, requirement) for what the tables need beyond the fields' types."""
    amounts = {f"case.{name}": value for name, value in vars(row.case).items() if type(value) is int}
    for name, amount in (amounts | {"flop": row.flop, "bytes": row.bytes, "ceiling": row.ceiling}).items():
        yield name, amount is None or amount > 0, "be positive"
    yield "case.dtype", row.case.dtype in DTYPES, f"be one of {', '.join(DTYPES)}"
    yield "baseline", row.baseline is None or 0 <= row.baseline < count, "be the index of a row"
    yield "results", OURS in row.results, f"include {OURS}"
    for name, result in row.results.items():
        are_samples = len(result.seconds) != 1 and all(sample > 0 for sample in result.seconds)
        yield f"results.{name}.seconds", are_samples, "be empty, or hold two or more positive times"
