"""What a run measured, and its JSON form. Every release opens the files of all earlier ones: see docs/performance.md.

A field may be added, with a default. Any other change needs a new `VERSION`, and code in `load` for the old ones.
"""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from jax_attn._tools.bench.case import Case

FORMAT, VERSION = "jax_attn.bench", 1
OURS = "jax_attn"

Status = Literal["ok", "refused", "out of memory", "wrong", "failed"]


@dataclass
class Result:
    """Of one contender on one case."""

    status: Status
    note: str = ""  # Why it has no times, or else which of its implementations ran.
    seconds: list[float] = field(default_factory=list)  # A call, in each sample.
    error: float | None = None  # See `_mismatch.relative_error`; None if it was not checked or not finite.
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
    ceiling: float | None  # The `rate` of a matrix product or a copy, interleaved with the case, on all its devices.
    baseline: int | None  # The index of the row that this one was interleaved with, to be compared with it.
    results: dict[str, Result]

    def rate(self, contender: str) -> float | None:
        """Bytes a second if the row has `bytes`, and otherwise FLOP a second."""
        median = self.results[contender].median if contender in self.results else None
        return median and (self.bytes or self.flop) / median

    def share(self, contender: str) -> float | None:
        """Of the ceiling."""
        rate = self.rate(contender)
        return rate / self.ceiling if rate and self.ceiling else None

    def speed_up(self, peer: str) -> float | None:
        """How many times as fast as the peer we are."""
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
        """One line a row, so that the file can be read and compared."""
        content: dict[str, Any] = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self)
        rows = ",\n".join(json.dumps(row, allow_nan=False) for row in content.pop("rows"))
        head = json.dumps(content, indent=1).removesuffix("\n}")
        path.write_text(f'{head},\n "rows": [\n{rows}\n]}}\n')


def load(path: Path) -> Report:
    """Raises ValueError for a file that is no report, or one of a later format."""
    try:
        content = json.loads(path.read_text())
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] <= VERSION:
            return _build(Report, content, rows=[_row(row) for row in content["rows"]])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a file that `bench --json` wrote ({type(error).__name__}: {error}).") from None
    raise ValueError(
        f"{path} has format version {content['version']}, and this release reads up to {VERSION}. Upgrade jax_attn."
    )


def _row(content: dict[str, Any]) -> Row:
    results = {name: _build(Result, result) for name, result in content["results"].items()}
    return _build(Row, content, case=_build(Case, content["case"]), results=results)


def _build(kind: Any, content: dict[str, Any], **parts: Any) -> Any:
    """Fields that a later release added are left out."""
    known = {member.name for member in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in content.items() if name in known} | parts)
