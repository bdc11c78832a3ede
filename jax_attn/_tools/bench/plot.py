"""Draws a report as bar charts. Importing this module imports Matplotlib."""

from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from jax_attn._tools.bench.contenders import PEERS
from jax_attn._tools.bench.report import OURS, Report, Row
from jax_attn._tools.bench.tables import by_dtype, peers_in, titles, unit_of

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())

# Okabe and Ito's colours and three of Paul Tol's, which stay apart for colour-blind readers.
_PALETTE = (
    *("#0072b2", "#999999", "#009e73", "#e69f00", "#d55e00", "#f0e442", "#cc79a7", "#56b4e9"),
    *("#882255", "#44aa99", "#332288"),
)
_COLOURS = dict(zip((OURS, *PEERS), _PALETTE, strict=True))


def draw(report: Report, path: Path) -> None:
    """Draws one panel for each dtype of each suite that has timings."""
    timed = {name: [row for row in rows if any(map(row.rate, row.results))] for name, rows in report.suites().items()}
    panels = [(suite, rows) for suite in timed for rows in by_dtype(timed[suite]).values()]
    columns = 1 if len(panels) < 2 or max(len(rows) for _, rows in panels) > 16 else 2
    lines = max(1, -(-len(panels) // columns))
    figure = Figure(figsize=(13, 0.8 + 2.9 * lines), layout="constrained")
    legend: dict[str, Artist] = {}
    for at, (suite, rows) in enumerate(panels):
        axes = figure.add_subplot(lines, columns, at + 1)
        _draw_panel(axes, report, suite, rows)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.suptitle(f"{report.hardware}: higher is better")
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=8, frameon=False)
    figure.savefig(path, dpi=100)


def _draw_panel(axes: Axes, report: Report, suite: str, rows: list[Row]) -> None:
    unit, size = unit_of(report, rows[0])
    names = [OURS, *peers_in(rows)]
    width = 0.8 / len(names)
    for order, name in enumerate(names):
        for at, row in enumerate(rows):
            x = at + (order - (len(names) - 1) / 2) * width
            if rate := row.rate(name):
                error = rate * row.results[name].spread / size
                axes.bar(x, rate / size, width, yerr=error, color=_COLOURS.get(name), label=name, ecolor="#333333")
            elif name in row.results:
                axes.text(x, 0, f" {row.results[name].status}", rotation=90, ha="center", va="bottom", size=7)
    for at, row in enumerate(rows):
        if row.ceiling:
            axes.hlines(row.ceiling / size, at - 0.45, at + 0.45, "black", linewidth=1, label="matrix product, or copy")
    common, labels = titles(rows)
    axes.set_title(f"{suite}: {common}", size=10)
    axes.set_xticks(range(len(rows)), [_wrap_label(label) for label in labels], size=7)
    axes.set_xlim(-0.6, len(rows) - 0.4)
    axes.set_ylabel(unit)
    axes.spines[["top", "right"]].set_visible(False)


def _wrap_label(label: str) -> str:
    return label.replace(" ", "\n").replace("+", "+\n").replace("packed-", "packed\n")
