"""scripts/tune_sm90.py, with the simulator in place of a GPU."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from harness import SM90, check, make_inputs
from jax_attn._backends.cuda.sm90_tiles import Backward, Forward

SCRIPT = Path(__file__).parents[2] / "scripts/tune_sm90.py"
pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(SCRIPT))


def test_candidates_that_do_not_fit_are_dropped():
    command = [sys.executable, SCRIPT, "--compile-only", "--rows", "128/128", "--columns", "backward"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert lines[1] == f"  {Backward(64, 128)}: compiles"
    assert f"  {Backward(128, 128, 3)}: compiles" not in lines


@pytest.mark.parametrize(("column", "choice"), [("forward", Forward(128, 96)), ("backward", Backward(64, 64))])
def test_only_a_right_candidate_gets_a_time(script, column, choice):
    def spoil_hopper(ptx):
        return ptx.replace("ex2.approx.ftz", "abs") if "wgmma" in ptx else ptx

    candidate = script["Candidate"]((64, 64), column, choice)
    for edit, timed in [(None, [candidate]), (spoil_hopper, [])]:
        with SM90.active(edit=edit):
            assert list(script["seconds_of"]([candidate], 1e-3, length=128, tokens=128, width=64)) == timed


@pytest.mark.parametrize(
    ("column", "choice"),
    [
        ("forward", Forward(128, 176, ping_pong=False, rescale_early=True, stages=3)),
        ("forward", Forward(192, 96, ping_pong=True, rescale_early=True, stages=3)),
        ("backward", Backward(64, 128, stages=3)),
        ("backward", Backward(64, 64, stages=3)),
    ],
    ids=str,
)
def test_schedules_that_the_table_does_not_use_are_right_too(script, column, choice, small_gpu):
    with script["Candidate"]((64, 64), column, choice).in_table(), SM90.active():
        check(SM90, make_inputs(1, 700, heads=1, dtype="bfloat16") | {"is_causal": True})
