"""CI's default form runs every conformance test on each CUDA family that serves it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.ci_cases import ONLY_CASES, ONLY_IN_SWEEPS, families_of

FOLDER = Path(__file__).parents[2] / "backends/conformance"


@pytest.mark.slow
def test_every_test_has_a_case_on_each_family():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "not sweep", "-k", "simulated", FOLDER]
    cases = re.findall(r"(\w+\.py)::(\w+)\[(.*)\]", subprocess.check_output(command, text=True))
    found = {(f"{file}::{test}", re.search(r"cuda_sm\d+", case)[0]) for file, test, case in cases}

    expected = {
        (f"{path.name}::{test}", family)
        for path in FOLDER.glob("test_*.py")
        for test in re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE)
        for family in families_of(path.name, test)
        if f"{path.name}::{test}" not in ONLY_IN_SWEEPS
    }
    assert found == expected
    for test, ids in ONLY_CASES.items():  # An id that is out of date would silently drop its case.
        assert sum(name == test for _, name, _ in cases) == len(families_of("", test)) * len(ids), test
