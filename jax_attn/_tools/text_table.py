"""Tables that line up in a terminal and are also Markdown."""

from collections.abc import Sequence


def text_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are aligned to the left, and the others to the right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * (width - 1) + ("-" if at < left else ":") for at, width in enumerate(widths)])

    def line(row: list[str]) -> str:
        aligned = (cell.ljust(widths[at]) if at < left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        return f"| {' | '.join(aligned)} |"

    return "\n".join(map(line, cells))
