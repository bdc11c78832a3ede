"""scripts/gpu.sh from end to end on a stand-in GPU, in miniature. It needs what CI installs for `rehearsal`."""

import importlib.util
import os
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from stand_in_gpu import Machine

SCRIPT = Path(__file__).parents[2] / "scripts/gpu.sh"
pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs JAX's CUDA plugin"),
]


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


def test_first_contact_with_a_hang_and_a_sticky_fault(rehearse):
    """Each is planted in a kernel that one test uses. It names that test, and costs nothing else."""
    machine = Machine(hang="sm80_backward_float16_d24", fault="sm90_forward_float16_d16")
    status, verdicts, summary = rehearse(machine=machine)
    assert list(verdicts) == ["build", "info", "launcher", *steps("check", "conformance", "train", "bench")]
    assert (status, [name for name, verdict in verdicts.items() if verdict != "ok"]) == (1, steps("conformance"))
    failed = set(re.findall(r"FAILED \S+::test_sizes_off_the_tile\w+\[cuda_(sm\d+).*'dim': (\d+)", summary))
    assert failed == {("sm80", "19"), ("sm90", "16")}
    assert summary.count("\n    3 passed") == 2  # The other three of each family.
    assert summary.count("The losses differ by") == 2 and "TFLOP/s" in summary


def test_a_step_that_hangs_leaves_the_next_its_time(rehearse):
    status, verdicts, _ = rehearse("train", machine=Machine(hang="sm80_forward"))
    assert (status, verdicts["train-sm80"], verdicts["train-sm90"]) == (1, "OUT OF TIME", "ok")


def test_tuning(rehearse):
    status, _, summary = rehearse("tune")
    assert status == 0 and "(64, 64): Choices(Forward(" in summary and summary.count("winner") == 3


@pytest.mark.parametrize(("allocator", "verdict"), [(None, "ok"), ("platform", "FAILED")])
def test_the_sanitizer_must_see_a_planted_overrun(rehearse, allocator, verdict):
    variables = {"XLA_PYTHON_CLIENT_ALLOCATOR": allocator} if allocator else {}
    _, verdicts, summary = rehearse("sanitize", machine=Machine(capability=80 if allocator else 90), **variables)
    assert verdicts.pop("overrun-is-seen") == verdict
    assert ("proves nothing" in summary) == bool(allocator)
    assert set(verdicts.values()) == {"ok"} and "racecheck-sm80" in verdicts
