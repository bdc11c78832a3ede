"""Formats a report as text, which is also valid Markdown."""

import statistics
from collections.abc import Iterator, Sequence

from jax_attn._tools.bench.report import OURS, Report, Result, Row
from jax_attn._tools.text_table import text_table


def titles(rows: Sequence[Row]) -> tuple[str, list[str]]:
    """Returns the words that all the rows' cases share, and a label of the remaining words for each row."""
    words = [row.case.words() for row in rows]
    common = [word for word in words[0] if all(word in others for others in words)]
    labels = [" ".join(word for word in own if word not in common) or "plain" for own in words]
    return " ".join(word for word in common if word != rows[0].suite), labels


def peers_in(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.results if name != OURS))


def by_dtype(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {dtype: [row for row in rows if row.case.dtype == dtype] for dtype in (row.case.dtype for row in rows)}


def unit_of(report: Report, row: Row) -> tuple[str, float]:
    """Returns the name and the size of the unit in which `row.rate` is shown."""
    return ("GB/s", 1e9) if row.bytes else ("GFLOP/s", 1e9) if report.platform == "cpu" else ("TFLOP/s", 1e12)


def heading(report: Report) -> str:
    lines = [
        f"`{report.command}` on {report.hardware}, {report.created[:10]}.",
        f"Versions: {', '.join(f'{name} {version}' for name, version in report.versions.items())}.",
    ]
    if report.absent:
        lines.append(f"Absent: {', '.join(f'{name} ({reason})' for name, reason in report.absent.items())}.")
    return "\n".join(lines)


def suite_table(report: Report, suite: str, brief: bool) -> str:
    """One line for each contender and case or, if `brief`, one for each case with the peers as ratios."""
    rows = report.suites()[suite]
    common, labels = titles(rows)
    peers = peers_in(rows)
    figures = ["ms", "spread", unit_of(report, rows[0])[0], "of copy" if rows[0].bytes else "of matmul", "MiB"]
    if all(result.status == "ok" and not result.seconds for row in rows for result in row.results.values()):
        header = ["case", "contender", "results MiB", "temporaries MiB", "temporaries / query"]
        lines = [line for row, label in zip(rows, labels, strict=True) for line in _memory_lines(row, label)]
        table = text_table(header, lines, left=2)
    elif brief:
        lines = [
            [label, *_figures(report, row, OURS), *(_ratio_or_status(row, peer) for peer in peers)]
            for row, label in zip(rows, labels, strict=True)
        ]
        table = text_table(["case", *figures, *(f"vs {peer}" for peer in peers)], lines)
    else:
        lines = [
            [label * (name == OURS), _name(name, result), *_figures(report, row, name), _ratio(row.speed_up(name))]
            for row, label in zip(rows, labels, strict=True)
            for name, result in row.results.items()
        ]
        table = text_table(["case", "contender", *figures, "time / ours"], lines, left=2)
    notes = dict.fromkeys(
        f"- {name}, {result.status}: {result.note}"
        for row in rows
        for name, result in row.results.items()
        if result.status != "ok"
    )
    return "\n\n".join(filter(None, [f"**{suite}**: {common}", table, "\n".join(notes)]))


def summary(report: Report) -> str:
    return "\n\n".join(filter(None, [_ceilings(report), _geometric_means(report), _comparisons(report)]))


def full_text(report: Report, brief: bool) -> str:
    tables = [suite_table(report, suite, brief) for suite in report.suites()]
    return "\n\n".join([heading(report), *tables, summary(report)])


def _name(name: str, result: Result) -> str:
    return f"{name} ({result.note})" if result.status == "ok" and result.note else name


def _figures(report: Report, row: Row, name: str) -> list[str]:
    result, rate, share = row.results[name], row.rate(name), row.share(name)
    memory = "" if result.memory is None else _number(result.memory / 2**20)
    if result.median is None or rate is None:
        return [result.status, "", "", "", memory]
    speed = _number(rate / unit_of(report, row)[1])
    return [_number(result.median * 1e3), f"{result.spread:.0%}", speed, f"{share:.0%}" if share else "", memory]


def _ratio_or_status(row: Row, peer: str) -> str:
    status = row.results[peer].status if peer in row.results else ""
    return _ratio(row.speed_up(peer)) if status == "ok" else status


def _memory_lines(row: Row, label: str) -> Iterator[list[str]]:
    for name, result in row.results.items():
        results, temporaries = result.result_bytes or 0, result.temporary_bytes or 0
        sizes = (results / 2**20, temporaries / 2**20, temporaries / row.case.query_bytes())
        yield [label * (name == OURS), _name(name, result), *map(_number, sizes)]


def _ceilings(report: Report) -> str:
    rates: dict[tuple[str, str], list[float]] = {}
    for row in report.rows:
        if row.ceiling and (report.platform == "cpu" or row.case.task != "training step"):
            unit, size = unit_of(report, row)
            name = "copy" if row.bytes else f"{row.case.dtype} matrix product"
            rates.setdefault((name, unit), []).append(row.ceiling / size)
    parts = [
        f"{name} {_number(statistics.median(seen))} {unit} ({_number(min(seen))} to {_number(max(seen))})"
        for (name, unit), seen in rates.items()
    ]
    return f"**Ceilings**, with their range during the run: {'; '.join(parts)}." if parts else ""


def _geometric_means(report: Report) -> str:
    sets = report.suites()
    if "forward" in sets and "backward" in sets:
        sets = {"forward and backward": sets["forward"] + sets["backward"]} | sets
    peers = peers_in(report.rows)
    lines = [
        [suite, dtype, len(rows), _mean_share(rows), *(_mean_speed_up(rows, peer) for peer in peers)]
        for suite in sets
        for dtype, rows in by_dtype([row for row in sets[suite] if row.rate(OURS)]).items()
    ]
    if not lines:
        return ""
    caption = (
        "**Geometric means**: how many times as fast as each peer jax_attn is, with its worst case in brackets. "
        '"Of ceiling" is over the longest cases that have no mask.'
    )
    header = ["suite", "dtype", "cases", "of ceiling", *(f"vs {peer}" for peer in peers)]
    return f"{caption}\n\n{text_table(header, lines, left=2)}"


def _mean_share(rows: list[Row]) -> str:
    longest = max(row.case.keys for row in rows)
    plain = [row for row in rows if row.case.keys == longest and not row.case.causal and not row.case.mask]
    shares = [share for row in plain if (share := row.share(OURS))]
    return f"{statistics.geometric_mean(shares):.0%}" if shares else ""


def _mean_speed_up(rows: list[Row], peer: str) -> str:
    ratios = [ratio for row in rows if (ratio := row.speed_up(peer))]
    if not ratios:
        return ""
    count = f", {len(ratios)} of {len(rows)}" if len(ratios) < len(rows) else ""
    return f"{_ratio(statistics.geometric_mean(ratios))} ({_ratio(min(ratios))}{count})"


def _comparisons(report: Report) -> str:
    lines = []
    for row in report.rows:
        if row.baseline is not None:
            baseline = report.rows[row.baseline]
            ours, base = row.results[OURS], baseline.results[OURS]
            if ours.median and base.median:
                common, labels = titles([row, baseline])
                memory = ours.memory / base.memory if ours.memory and base.memory else None
                ratios = (ours.median / base.median, base.median / ours.median, memory)
                lines.append([common, " vs ".join(labels), *map(_ratio, ratios)])
    header = ["case", "comparison", "time", "speed", "memory"]
    return f"**jax_attn against itself**\n\n{text_table(header, lines, left=2)}" if lines else ""


def _number(value: float) -> str:
    """Formats with at least three digits, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.001 else f"{value:.3f}"


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{_number(ratio)}x"
