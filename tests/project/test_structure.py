"""The rules of docs/architecture.md that a program can check."""

import ast
import re
from collections import Counter
from pathlib import Path

import jax
import pytest

from jax_attn._backends.cuda import binding, nvrtc
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._problem.config import Config
from jax_attn._problem.kinds import KINDS
from jax_attn._problem.option import Option
from jax_attn._problem.problem import Problem, Target

ROOT = Path(__file__).parents[2]
MODULES = {path.relative_to(ROOT / "jax_attn"): path.read_text() for path in (ROOT / "jax_attn").rglob("*.py")}
LAYERS = ("_tools", "_integrations", "_nn", "_kv_cache", "_parallel", "_api", "_core", "_backends", "_mods", "_problem")
KERNEL_LAYERS = {"ptx": 0, "tile": 1, "attention": 2, "sm80": 3, "sm90": 3}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    texts = [text for path, text in MODULES.items() if path.parts[0] == layer]
    imported = {name for text in texts for name in re.findall(r"(?:from|import) jax_attn\.(\w+)", text)}
    assert texts and not imported & set(LAYERS[: LAYERS.index(layer)])


def test_jaxs_private_names_have_two_places():
    found = {path.as_posix() for path, text in MODULES.items() if "jax._src" in text}
    assert found == {"_core/sharding/jax_internals.py", "_backends/cudnn/jax_primitives.py"}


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


def test_the_cuda_kernels_read_every_option_and_refuse_one_that_they_do_not():
    assert [kind for kind in KINDS if not binding.is_read(kind)] == []

    class Novelty(Option):
        argument = "`novelty`"

    shapes = dict.fromkeys(("query", "key", "value"), jax.ShapeDtypeStruct((1, 8, 1, 8), "float16"))
    problem = Problem(Config((Novelty(),)), Target("cuda", 80), shapes)
    assert "the kernels do not apply `novelty`" in Sm80().refusals(problem)
