"""In the Hopper kernels' machine code, nothing touches the registers of a wgmma in flight."""

import functools
import re

import pytest

from jax_attn._backends.cuda import nvrtc, sm90_tiles
from jax_attn._tools.cli.calls import OPTIONS, SampleCall
from jax_attn._tools.cli.kernels import launches_of
from support.cuda import sass
from support.harness import ALL_AT_ONCE

pytestmark = pytest.mark.skipif(
    nvrtc.unavailable() is not None or sass.nvdisasm() is None, reason="needs NVRTC and nvdisasm"
)

QUICK = SampleCall(head_dim=128, options=("causal",))
WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (0x\w+)")
both_passes = pytest.mark.parametrize("which", [0, 1], ids=["forward", "backward"])


def listings_of(call):
    """The SASS of the forward and the backward kernel. The bias gradient's kernel is left out: it has no wgmma."""
    kernels = [launch.kernel for launch in launches_of(call, "sm_90a") if "wgmma" in launch.kernel.ptx]
    assert len(kernels) == 2
    return [sass.disassemble(kernel.cubin) for kernel in kernels]


@functools.cache
def quick_listings():
    return listings_of(QUICK)


def sweep():
    """The calls of test_compiler_reports.py, and each row of the tile table with options or `reproducible`."""
    rows = [{"head_dim": dim, "value_head_dim": value_dim} for dim, value_dim in sm90_tiles.TABLE]
    alone = [(name,) for name in OPTIONS if name not in ("causal", "batch-invariant")]
    yield from (SampleCall(**row, options=options) for row in rows for options in [(), ("causal",)])
    yield from (SampleCall(head_dim=dim, options=options) for dim in (64, 128) for options in alone)
    yield from (
        SampleCall(**row, options=options) for row in rows for options in [("causal", "reproducible"), ALL_AT_ONCE]
    )
    yield SampleCall(dtype="float16", options=("causal",))
    yield SampleCall(batch=1, heads=2, query_length=128, key_length=16384)  # Its keys are split between blocks.


def violations(listing):
    return {hazard.violation for hazard in sass.hazards(listing)}


@both_passes
def test_no_hazards(which):
    assert [str(hazard) for hazard in sass.hazards(quick_listings()[which])] == []


@pytest.mark.sweep
@pytest.mark.parametrize("call", list(sweep()), ids=str)
def test_no_hazards_with_other_tiles_and_options(call):
    assert [str(hazard) for listing in listings_of(call) for hazard in sass.hazards(listing)] == []


@both_passes
@pytest.mark.parametrize(
    "change",
    [lambda wait: f"WARPGROUP.DEPBAR.LE gsb0, {int(wait[1], 16) + 1:#x}", lambda wait: "NOP"],
    ids=["weakened", "removed"],
)
def test_a_fault_in_any_one_wait_is_found(which, change):
    listing = quick_listings()[which]
    waits = list(WAIT.finditer(listing))
    assert len(waits) >= 4
    for wait in waits:
        assert "reads the accumulator" in violations(listing[: wait.start()] + change(wait) + listing[wait.end() :])


def line(heading, text, reads=(), writes=()):
    """A line of a listing: an instruction, and its row of the life-range chart whose header is `heading`."""
    columns = sass.chart_columns(heading)
    registers = (columns.get(column) for column in range(max(columns) + 1))
    return f"/*0*/ {text} ; // |{''.join(' v^x'[(r in reads) + 2 * (r in writes)] for r in registers)} |"


@both_passes
@pytest.mark.parametrize(
    ("held", "access", "expected"),
    [
        ("a", "writes", {"writes an A register"}),
        ("a", "reads", set()),
        ("accumulator", "writes", {"writes the accumulator"}),
        ("accumulator", "reads", {"reads the accumulator"}),
    ],
)
def test_a_planted_access_is_found(which, held, access, expected):
    listing = quick_listings()[which]
    hgmma = next(each for each in sass.parse(listing)[0] if (product := sass.product_of(each)) and product.a)
    register = max(getattr(sass.product_of(hgmma), held))
    text = f"MOV R{register}, RZ" if access == "writes" else f"R2UR UR4, R{register}"
    planted = line(listing, text, **{access: [register]})
    assert violations(re.sub(rf"/\*{hgmma.address}\*/.*\n", rf"\g<0>{planted}\n", listing)) == expected


HEADING = """.section .text.small
// |   00000000001111111111 |
// | # 01234567890123456789 |
.global small
"""
STEPS = {
    "multiply": ("HGMMA.64x16x16.F32.BF16 R0, R16, gdesc[UR4], R0", [*range(8), *range(16, 20)], range(8)),
    "commit": ("HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0",),
    "multiply half": ("HGMMA.64x8x16.F32 R4, gdesc[UR4], R4", range(4, 8), range(4, 8)),
    "multiply the result": ("HGMMA.64x16x16.F32 R8, R0, gdesc[UR4], RZ, !UPT", range(4), range(8, 16)),
    "multiply into A": ("HGMMA.64x8x16.F32 R16, gdesc[UR4], RZ, !UPT", (), range(16, 20)),
    "wait 0": ("WARPGROUP.DEPBAR.LE gsb0, 0x0",),
    "wait 1": ("WARPGROUP.DEPBAR.LE gsb0, 0x1",),
    "maybe wait": ("@P0 WARPGROUP.DEPBAR.LE gsb0, 0x0",),
    "use": ("R2UR UR4, R7", [7]),
}


def small(program):
    """Builds a listing from a semicolon-separated list of labels, keys of `STEPS`, and SASS without registers."""
    steps = [*program.split("; "), "EXIT"]
    return HEADING + "\n".join(step if step[-1] == ":" else line(HEADING, *STEPS.get(step, [step])) for step in steps)


@pytest.mark.parametrize(
    ("program", "safe"),
    [
        ("multiply; multiply; commit; wait 0; use", True),
        ("multiply; wait 0; use", False),
        ("multiply; commit; wait 1; use", False),
        ("multiply; commit; commit; wait 1; use", True),
        ("multiply; commit; maybe wait; use", False),
        ("multiply; multiply half", False),
        ("multiply; multiply the result", False),
        ("multiply; multiply into A", False),
        ("multiply; commit; @P0 BRA `(end); wait 0; end:; use", False),
        ("multiply; commit; BRA P1, `(end); use; end:", False),
        ("multiply; commit; BRA `(end); use; end:", True),
        ("multiply; commit; @P0 EXIT; use", False),
        ("multiply; commit; EXIT; use", True),
        ("loop:; use; multiply; commit; @P0 BRA `(loop); wait 0", False),
        ("loop:; wait 0; use; multiply; commit; @P0 BRA `(loop); wait 0", True),
        ("multiply; CALL.REL.NOINC `(f); EXIT; f:; use; RET.REL.NODEC `(small)", False),
        ("multiply; CALL.REL.NOINC `(f); use; EXIT; f:; RET.REL.NODEC `(small)", False),
    ],
)
def test_every_path_is_followed(program, safe):
    assert (not sass.hazards(small(program))) == safe


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        (small("multiply; BRX UR4"), "cannot tell where"),
        (small("multiply; BRA `(elsewhere)"), "cannot tell where"),
        (small("multiply; LEAP `(end); end:"), "cannot tell where"),
        (small("multiply; MOV R9, RZ"), "the chart does not mark"),
        (small("multiply; WARPGROUP.DEPBAR.LE gsb1, 0x0"), "unknown kind of wait"),
        (small("multiply").replace("64x16x16.F32.BF16", "64x16x8.F32.TF32"), "unknown shape"),
        (small("multiply").replace("64x16x16", "64x8x16"), "other registers than its shape"),
        (small("multiply").replace("EXIT", "NOP"), "past the last instruction"),
        (small("multiply").replace("EXIT ;", "EXIT"), "cannot parse"),
        (small("multiply") * 2, "expected one kernel"),
        (small("use"), "no HGMMA"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_what_is_not_understood_is_an_error(listing, message):
    with pytest.raises(sass.UnknownSassError, match=message):
        sass.hazards(listing)
