"""The manual says what the code does. Its links are checked by building the site."""

import ast
import itertools
import json
import lzma
import re
import runpy

import jax
import jax.numpy as jnp
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import launches_of
from support.harness import ALL_AT_ONCE
from support.manual import PAGES, ROOT, TEXT, fragments, quoted, run_samples, table_after
from support.ptx_simulator import ptx

needs_nvrtc = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")


@pytest.mark.parametrize("page", [name for name, text in TEXT.items() if "```python" in text])
@pytest.mark.slow
def test_the_samples_run(page):
    """Optax does not work under strict promotion."""
    with jax.numpy_dtype_promotion("standard" if "import optax" in TEXT[page] else "strict"):
        run_samples(page)


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\]\(docs/([\w/-]+\.md)\)", TEXT["README.md"])) == set(PAGES) - {"README.md"}


def test_the_pages_that_the_code_names_exist():
    folders = ("jax_attn", "csrc", "tests", "scripts", "examples")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".sh", ".h")]
    named = {page for file in files for page in re.findall(r"docs/([\w/-]+\.md)", file.read_text(encoding="utf-8"))}
    assert named and named <= set(PAGES)


def test_ci_runs_the_readmes_commands():
    commands = re.findall(r"```sh\n(.*)\n```", TEXT["README.md"])
    assert len(commands) == 2
    assert all(command in (ROOT / ".ci/run").read_text() for command in commands)


def test_the_recipes_are_those_of_the_example():
    example = ast.unparse(ast.parse((ROOT / "examples/variants.py").read_text()))
    blocks = [ast.unparse(ast.parse(block)) for block in fragments("guides/custom-masks.md")]
    assert len(blocks) == 10 and [block for block in blocks if block not in example] == []


@pytest.mark.slow
def test_the_pictures_of_masks_are_current():
    pictures = runpy.run_path(str(ROOT / "scripts/draw_masks.py"))["pictures"]()
    assert {path: path.read_text() for path in (ROOT / "docs/images/masks").iterdir()} == pictures


@needs_nvrtc
@pytest.mark.parametrize("row", table_after("## What is chosen", "reference/implementations.md"), ids=lambda x: x[0])
def test_the_support_table(row):
    device, *chosen = (quoted(cell)[0] for cell in row)
    float32 = {"dtype": "float32"}
    too_wide = [{"head_dim": 520}, {"head_dim": 584}]  # Beyond the limit on values, and beyond that on keys too.
    columns = [[{}], [{"query_length": 64}], [float32], [float32], too_wide, [{"dtype": "float64"}]]
    precisions = [None, None, None, "highest", None, None]
    arch = None if device == "cpu" else device

    def check(call, expected):
        assert jax_attn.explain(**call.arguments(), arch=arch).implementation == expected, call

    for calls, precision, expected in zip(columns, precisions, chosen, strict=True):
        with jax.enable_x64(), jax.default_matmul_precision(precision):
            for sizes, options in itertools.product(calls, [(), ALL_AT_ONCE]):
                jax.eval_shape(lambda: check(SampleCall(**sizes, options=options), expected))  # noqa: B023


@pytest.mark.sweep
@needs_nvrtc
def test_the_list_of_uncalibrated_instructions_is_complete():
    def forms(text, entry):
        """A wgmma's width counts as one form, and the rest of its opcode as another."""
        whole = {instruction.opcode for instruction in ptx.parse(text, entry).instructions}
        opcodes = {re.sub(r"m64n\d+", "m64", opcode) for opcode in whole}
        opcodes |= {width[0] for opcode in whole if (width := re.match(r"wgmma.*m64n\d+", opcode))}
        kinds = r"bar|mbarrier|fence|cp\.|wgmma|mma|ldmatrix|stmatrix|red|atom|elect|setmaxnreg|shfl|vote|prefetch"
        return {opcode for opcode in opcodes if re.match(rf"{kinds}|ld\.acquire|st\.release", opcode)}

    files = (ROOT / "tests/support/ptx_simulator/tests").glob("*.json.xz")
    fixtures = [each for file in files for each in json.loads(lzma.decompress(file.read_bytes()))["fixtures"].values()]
    calibrated = set().union(*(forms(fixture["ptx"], fixture["kernel"]) for fixture in fixtures))
    calls = [SampleCall(options=("causal",)), SampleCall(head_dim=256, dtype=jnp.float16, options=ALL_AT_ONCE)]
    calls += [SampleCall(head_dim=256), SampleCall(batch=1, heads=1, query_length=128, key_length=4096)]
    launches = [launch for call in calls for arch in ("sm_80", "sm_90a") for launch in launches_of(call, arch)]
    used = set().union(*(forms(launch.kernel.ptx, launch.kernel.name) for launch in launches))
    listed = {
        name for row in table_after("no independent calibration", "internals/simulator.md") for name in quoted(row[0])
    }
    assert listed == used - calibrated
