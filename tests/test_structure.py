"""The rules of docs/architecture.md that a program can check."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

from jax_attn._backends.cuda import nvrtc
from jax_attn._problem.option import every_kind

ROOT = Path(__file__).parents[1]
MODULES = {path.relative_to(ROOT / "jax_attn"): path.read_text() for path in (ROOT / "jax_attn").rglob("*.py")}
LAYERS = ("_tools", "_flax", "_api", "_core", "_sharding", "_backends", "_problem")
KERNEL_LAYERS = {"ptx": 0, "tile": 1, "attention": 2, "sm80": 3, "sm90": 3}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    texts = [text for path, text in MODULES.items() if path.parts[0] == layer]
    imported = {name for text in texts for name in re.findall(r"(?:from|import) jax_attn\.(\w+)", text)}
    assert texts and not imported & set(LAYERS[: LAYERS.index(layer)])


def test_jaxs_private_names_have_one_place():
    assert [path.as_posix() for path, text in MODULES.items() if "jax._src" in text] == ["_sharding/jax_internals.py"]


def test_one_name_means_one_class():
    """But for the modules that linen and NNX both have."""
    classes = Counter(
        node.name
        for path, text in MODULES.items()
        for node in ast.parse(text).body
        if isinstance(node, ast.ClassDef) and not path.name.startswith("linen")
    )
    assert [name for name, count in classes.items() if count > 1] == []


def test_includes_point_down_and_inline_ptx_has_one_folder():
    for name, text in nvrtc.sources().items():
        folder = name.partition("/")[0]
        for included in re.findall(r'#include "(\w+)/', text):
            assert included == folder or KERNEL_LAYERS[included] < KERNEL_LAYERS[folder], name
        assert folder == "ptx" or not re.search(r"\basm\b", text), name


@pytest.mark.parametrize("kind", every_kind(), ids=lambda kind: kind.__name__)
def test_the_cuda_kernels_read_every_option(kind):
    """An option that they did not know would be bound, and then ignored. The CPU's handler checks that at each call."""
    text = "\n".join(text for name, text in nvrtc.sources().items() if name.startswith("attention/"))
    names = [*(array.name for array in (*kind.operands, *kind.results)), *kind().constants()]
    assert all(re.search(rf"\bp_?\.{name}\b", text) for name in names)
    assert names or f"Options::k{kind.__name__}" in text
