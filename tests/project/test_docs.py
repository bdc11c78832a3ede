"""The manual says what the code does."""

import inspect
import json
import lzma
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from jax_attn._tools.cli.calls import SampleCall
from jax_attn._tools.cli.kernels import launches_of
from support.harness import ALL_AT_ONCE
from support.ptx_simulator import ptx

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXT = {name: path.read_text() for name, path in PAGES.items()}
needs_nvrtc = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")


def table_after(heading, page):
    """Each row's cells, without the header."""
    table = re.search(r"(?:^\|.*\n)+", TEXT[page].partition(heading)[2], re.MULTILINE)[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


@pytest.mark.parametrize("page", [name for name, text in TEXT.items() if "```python" in text])
@pytest.mark.slow
def test_the_samples_run(page):
    """A page's blocks share their variables. Those marked `py` are not whole programs."""
    variables = {}
    for block in re.finditer(r"```python\n(.*?)```", TEXT[page], re.DOTALL):
        lines_before = "\n" * TEXT[page].count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], PAGES[page], "exec"), variables)


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", TEXT[page]):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\]\(docs/(\w+\.md)\)", TEXT["README.md"])) == set(PAGES) - {"README.md"}


def test_ci_runs_the_readmes_commands():
    commands = re.findall(r"```sh\n(.*)\n```", TEXT["README.md"])
    assert len(commands) == 2
    assert all(command in (ROOT / ".ci/run").read_text() for command in commands)


def test_the_reference_has_every_argument_with_its_default():
    rows = {quoted(row[0])[0]: row[1].strip("` ") for row in table_after("## dot_product_attention", "api.md")}
    parameters = inspect.signature(jax_attn.dot_product_attention).parameters.values()
    expected = {p.name: "" if p.default is p.empty else repr(p.default).replace("'", '"') for p in parameters}
    assert rows == expected


def test_the_recipes_are_those_of_the_example():
    example, blocks = (
        (ROOT / "examples/variants.py").read_text(),
        re.findall(r"```py\n(.*?)```", TEXT["variants.md"], re.DOTALL),
    )
    assert len(blocks) == 10 and [block for block in blocks if block not in example] == []


@pytest.mark.slow
def test_the_pictures_of_masks_are_current():
    pictures = runpy.run_path(str(ROOT / "scripts/draw_masks.py"))["pictures"]()
    assert {path: path.read_text() for path in (ROOT / "docs/masks").iterdir()} == pictures


@needs_nvrtc
@pytest.mark.parametrize("row", table_after("## What is chosen", "implementations.md"), ids=lambda row: row[0])
def test_the_support_table(row):
    device, *chosen = (quoted(cell)[0] for cell in row)
    columns = [{}, {"query_length": 64}, {"dtype": "float32"}, {"head_dim": 584}, {"dtype": "float64"}]
    arch = None if device == "cpu" else device

    def check(call, expected):
        assert jax_attn.explain(**call.arguments(), arch=arch).implementation == expected, call

    with jax.enable_x64():
        for column, expected in zip(columns, chosen, strict=True):
            for options in [(), ALL_AT_ONCE]:
                jax.eval_shape(lambda: check(SampleCall(**column, options=options), expected))  # noqa: B023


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
    listed = {name for row in table_after("no independent calibration", "simulator.md") for name in quoted(row[0])}
    assert listed == used - calibrated
