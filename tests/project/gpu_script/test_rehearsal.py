"""scripts/gpu.sh from end to end on a stand-in GPU, in miniature. CI gives it the packages of a bare GPU machine."""

import importlib.util
import os
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from support.stand_in_driver import Machine

SCRIPT = Path(__file__).parents[3] / "scripts/gpu.sh"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs JAX's CUDA plugin"),
]
sweep = pytest.mark.sweep


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Shared, so that the package is built once."""
    return tmp_path_factory.mktemp("work")


@pytest.fixture
def rehearse(work, tmp_path):
    def rehearse(*stages, machine=None, **variables):
        """The exit status, each step's verdict, and the summary."""
        environment = (machine or Machine()).environment() | variables
        environment |= {"OUT": str(tmp_path), "WORK": str(work), "PYTHON": "python-in-miniature", "PATIENCE": "3"}
        status = subprocess.run(["bash", SCRIPT, *stages], env=environment).returncode
        summary = (tmp_path / "summary.txt").read_text()
        verdicts = dict(re.findall(r"^(\S+) +(ok|FAILED|OUT OF TIME) +\d+ s$", summary, re.MULTILINE))
        assert sorted(os.listdir(tmp_path)) == ["results.tar.gz", "summary.txt"]
        with tarfile.open(tmp_path / "results.tar.gz") as archive:
            assert {f"results/{name}.log" for name in verdicts} <= set(archive.getnames())
        return status, verdicts, summary

    return rehearse


def steps(*stages):
    return [f"{stage}-{family}" for stage in stages for family in ("sm80", "sm90")]


def test_the_first_steps_give_a_verdict_on_each_family_and_a_timing_and_tests_run(rehearse):
    """Beside pytest-benchmark, without msgspec, and with a tuning file."""
    assert importlib.util.find_spec("pytest_benchmark") and not importlib.util.find_spec("msgspec")
    tuning_file = str(SCRIPT.parents[1] / "tests/tools/tuner/format_1.json")
    status, verdicts, summary = rehearse("first", "smoke", JAX_ATTN_TUNING_FILE=tuning_file)
    assert set(verdicts) == {"build", "info", "first-timing", "verification", *steps("verdict", "smoke")}
    assert status == 0 and summary.count("ok: error") == 2 and summary.count("\n    1 passed") == 3
    assert "TFLOP/s" in summary and "cudnn" in summary.partition("first-timing")[2]


def test_the_first_steps_have_two_minutes_and_all_have_nine():
    text = SCRIPT.read_text()

    def seconds(*stages):
        bodies = (re.search(rf"^stage_{stage}\(\) {{.*?^}}", text, re.DOTALL | re.MULTILINE)[0] for stage in stages)
        steps = (found for body in bodies for found in re.findall(r"(?:(?:step|bench) (\S+)|deadline \+) (\d+)", body))
        return sum(int(limit) * (2 if "$family" in name else 1) for name, limit in steps)

    assert seconds("build", "first") == 120
    assert seconds("build", *re.search(r"set -- (.*)", text)[1].split()) <= 540


@sweep
def test_a_family_that_fails_its_verdict_is_not_the_one_that_is_timed(rehearse):
    status, verdicts, summary = rehearse("first", machine=Machine(fault="sm90_forward", driver="1"))
    assert (status, verdicts["verdict-sm90"], verdicts["verdict-sm80"], verdicts["first-timing"]) == (
        1,
        "FAILED",
        "ok",
        "ok",
    )
    assert "broke the CUDA context" in summary


@sweep
def test_first_contact_with_a_hang_and_a_sticky_fault(rehearse):
    """Each is planted in a kernel that one test uses. It names that test, and costs nothing else."""
    machine = Machine(hang="sm80_backward_float16_d24", fault="sm90_forward_float16_d16")
    status, verdicts, summary = rehearse(machine=machine)
    later = [
        "first-timing",
        "launcher",
        *steps("check", "smoke"),
        "verification",
        *steps("conformance", "train", "bench"),
    ]
    assert list(verdicts)[4:] == later
    assert (status, [name for name, verdict in verdicts.items() if verdict != "ok"]) == (1, steps("conformance"))
    failed = set(re.findall(r"FAILED \S+::test_sizes_off_the_tile\w+\[cuda_(sm\d+).*'dim': (\d+)", summary))
    assert failed == {("sm80", "19"), ("sm90", "16")}
    assert summary.partition("conformance")[2].count("\n    4 passed") == 2  # The other four of each family.
    assert summary.count("The losses differ by") == 2 and "TFLOP/s" in summary


@sweep
def test_a_step_that_hangs_says_where_and_leaves_the_next_its_time(rehearse, work):
    status, verdicts, _ = rehearse("train", machine=Machine(hang="sm80_forward"), JAX_ATTN_VERIFY="0")
    assert (status, verdicts["train-sm80"], verdicts["train-sm90"]) == (1, "OUT OF TIME", "ok")
    assert re.search(r'File ".*train_sharded.py", line \d+', (work / "results/train-sm80.log").read_text())


@sweep
def test_tuning(rehearse):
    status, _, summary = rehearse("tune")
    assert status == 0 and "(64, 64): Choices(Forward(" in summary and summary.count("winner") == 3


@sweep
@pytest.mark.parametrize(("allocator", "verdict"), [(None, "ok"), ("platform", "FAILED")])
def test_the_sanitizer_must_see_a_planted_overrun(rehearse, allocator, verdict):
    variables = {"XLA_PYTHON_CLIENT_ALLOCATOR": allocator} if allocator else {}
    _, verdicts, summary = rehearse("sanitize", machine=Machine(capability=80 if allocator else 90), **variables)
    assert verdicts.pop("overrun-is-seen") == verdict
    assert ("proves nothing" in summary) == bool(allocator)
    assert set(verdicts.values()) == {"ok"} and "racecheck-sm80" in verdicts
