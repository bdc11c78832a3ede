"""Draws the pictures of masks in the docs.

Each picture in masks.md shows the variable of its name, as the page's own code leaves it. Those in custom-masks.md show
the recipes of examples/variants.py.
"""

import re
import runpy
from pathlib import Path
from typing import Any

import numpy as np

PAGE = Path(__file__).parents[1] / "docs" / "guides" / "masks.md"
PICTURES = Path(__file__).parents[1] / "docs" / "images" / "masks"
RECIPES = Path(__file__).parents[1] / "examples" / "variants.py"


def picture(visible: np.ndarray, pixels: int = 14) -> str:
    """With so many `pixels` to a cell."""

    def cells(where: np.ndarray, colour: str) -> str:
        squares = (f"M{column}.08 {row}.08h.84v.84h-.84z" for row, column in np.argwhere(where))
        return f'<path fill="{colour}" d="{"".join(squares)}"/>'

    rows, columns = visible.shape
    size = f'width="{pixels * columns}" height="{pixels * rows}" viewBox="0 0 {columns} {rows}"'
    shapes = cells(visible, "#0072b2") + cells(~visible, "#8884")
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{shapes}</svg>\n'


def pictures() -> dict[Path, str]:
    text = PAGE.read_text()
    variables: dict[str, Any] = {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), variables)
    paths = (PICTURES / name for name in re.findall(r"images/masks/(\w+\.svg)", text))
    recipes = runpy.run_path(str(RECIPES))
    return {path: picture(variables[path.stem]) for path in paths} | {
        PICTURES / f"{name}.svg": picture(recipes["visible"](mask_mod, 36), pixels=6)
        for name, mask_mod in recipes["masks"](6).items()
    }


if __name__ == "__main__":
    for path, content in pictures().items():
        path.write_text(content)
