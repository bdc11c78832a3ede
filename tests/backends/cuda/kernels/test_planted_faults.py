"""Every fault in scripts/faults still matches exactly one place in the kernels' sources."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[4]


def test_every_fault_has_its_one_place():
    faults = runpy.run_path(str(ROOT / "scripts/plant_faults.py"))["FAULTS"]
    assert len(faults) >= 40
    for fault in faults:
        source = (ROOT / fault.path).read_text()
        assert fault.planted_in(source) != source
