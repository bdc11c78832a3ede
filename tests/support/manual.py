"""Reads the manual's pages, so that tests can hold their code and their tables to the library."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# By their paths within docs/.
PAGES = {path.relative_to(ROOT / "docs").as_posix(): path for path in sorted((ROOT / "docs").rglob("*.md"))}
PAGES["README.md"] = ROOT / "README.md"
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}


def run_samples(page):
    """Runs the page's `python` blocks in order, and returns their variables. Blocks marked `py` are left out."""
    variables = {}
    for block in re.finditer(r"```python\n(.*?)```", TEXT[page], re.DOTALL):
        lines_before = "\n" * TEXT[page].count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], PAGES[page], "exec"), variables)
    return variables


def fragments(page):
    """The page's blocks that are marked `py`."""
    return re.findall(r"```py\n(.*?)```", TEXT[page], re.DOTALL)


def table_after(heading, page):
    """Each row's cells, without the header."""
    table = re.search(r"(?:^\|.*\n)+", TEXT[page].partition(heading)[2], re.MULTILINE)[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)
