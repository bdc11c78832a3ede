"""The rules of docs/internals/architecture.md that a program can check."""

import ast
import re
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._api import readers
from jax_attn._api.attention import prepare_call
from jax_attn._api.keywords import POSITIONAL_OPTIONS, CommonOptions
from jax_attn._backends.cuda import nvrtc
from jax_attn._backends.kernel_options import ATTENTION_OPTIONS
from jax_attn._core.choice import BACKENDS
from jax_attn._core.sharding import hosts
from jax_attn._mods.options import Mod
from jax_attn._problem.config import Config
from jax_attn._problem.masks import Left
from jax_attn._problem.operands import INPUTS
from jax_attn._problem.option import Option
from jax_attn._problem.passes import FORWARD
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


def test_the_tests_mirror_the_layers_and_share_only_support():
    tests = {path.relative_to(ROOT / "tests"): path.read_text() for path in (ROOT / "tests").rglob("*.py")}
    folders = {path.parts[0] for path in tests if len(path.parts) > 1}
    assert folders - {"project", "support"} <= {layer.lstrip("_") for layer in LAYERS}
    for path, text in tests.items():
        assert path.parts[0] == "support" or re.match("test_|conftest|typed_use", path.name), path
        imports = re.findall(r"^\s*(?:from ([\w.]+) import|import ([\w.]+))", text, re.MULTILINE)
        assert not {"".join(names).split(".")[0] for names in imports} & (folders - {"support"}), path
        assert not re.search(r"^\s*(from|import) .*\btest_", text, re.MULTILINE), path


def test_any_stays_rare():
    assert sum(len(re.findall(r"\bAny\b", text)) for text in MODULES.values()) < 250


def test_the_digest_in_the_compilation_caches_key_covers_every_module(monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or b"")
    hosts.source_digest.__wrapped__()
    assert {path.relative_to(Path(jax_attn.__file__).parent) for path in read} >= {*MODULES}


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


def test_the_cuda_kernels_read_all_that_they_declare():
    """An option that the backend declared and no kernel read would be ignored."""
    code = re.sub("//.*", "", "\n".join(nvrtc.sources().values()))
    for option in ATTENTION_OPTIONS:
        names = [*(operand.name for operand in (*option.operands, *option.results)), *option().constants()]
        for pattern in [rf"\bp_?\.{name}\b" for name in names] or [rf"Options::k{option.__name__}\b"]:
            assert re.search(pattern, code), option


@pytest.mark.parametrize("name", ["cpu", "cuda_sm80", "cuda_sm90", "cudnn"])
def test_a_fused_backend_refuses_an_option_that_it_does_not_declare(name):
    class Novelty(Option):
        argument = "`novelty`"

    shapes = dict.fromkeys(INPUTS, jax.ShapeDtypeStruct((1, 8, 1, 8), "float16"))
    problem = Problem(Config((Novelty(),)), Target("cuda", 90), shapes)
    assert "it does not take `novelty`" in BACKENDS[name].refusals(problem, FORWARD)


def test_an_option_that_does_not_declare_its_array_is_not_ignored(monkeypatch):
    def read(given, call):
        yield Left(1), (np.zeros(1, np.int32),)

    monkeypatch.setattr(readers, "READERS", (*readers.READERS, read))
    with pytest.raises(ValueError, match="zip"):
        prepare_call(*[np.zeros((1, 4, 2, 8), np.float32)] * 3)


def test_the_keywords_that_go_by_positions_are_listed():
    """A cache must know them, to place its queries. These are all the keywords that a module passes on."""
    x = np.zeros((1, 4, 2, 8), np.float32)
    tokens, per_head = np.arange(4)[None], np.ones(2, np.float32)
    values = {
        **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths", "local_window_size", "query_offset"), 2),
        **dict.fromkeys(("query_positions", "query_segment_ids"), tokens),
        **{"scale": 0.5, "logits_soft_cap": 3.0, "alibi_slopes": per_head, "sinks": per_head},
        **{"implementation": "cpu", "reproducible": True, "batch_invariant": True, "precise_gradients": False},
        **{
            "score_mod": lambda score, b, h, q, k: score + (q * k).astype(score.dtype),
            "mask_mod": lambda b, h, q, k: q * k < 5,
        },
    }
    assert {*values, "key_value_positions", "key_value_segment_ids"} == CommonOptions.__annotations__.keys()

    def goes_by_positions(name):
        config = prepare_call(x, x, x, **{name: values[name]}).config
        return config.needs_positions or config.find(Mod)

    assert set(filter(goes_by_positions, values)) == POSITIONAL_OPTIONS
