"""Every fault in scripts/faults still matches exactly one place in the kernels' sources, and can be planted."""

import runpy
import subprocess
from pathlib import Path

import jax
import pytest

from support.ptx_simulator.build import COMPILER

ROOT = Path(__file__).parents[4]


def test_every_fault_has_its_one_place():
    faults = runpy.run_path(str(ROOT / "scripts/plant_faults.py"))["FAULTS"]
    assert len(faults) >= 40
    for fault in faults:
        source = (ROOT / fault.path).read_text()
        assert fault.planted_in(source) != source


@pytest.mark.slow
def test_the_cpu_kernels_compile_with_every_fault(tmp_path):
    """The switch needs both sides of a change to have one type."""
    runpy.run_path(str(ROOT / "scripts/plant_faults.py"))["copy_with_every_cpu_fault"](tmp_path)
    flags = ["-std=c++20", "-fsyntax-only", "-include", "switch.h", "-Icsrc", "-isystem", jax.ffi.include_dir()]
    subprocess.run([*COMPILER, *flags, "csrc/cpu/kernels/variant.cc"], cwd=tmp_path, check=True)
