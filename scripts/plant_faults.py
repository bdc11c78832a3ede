"""Plants small faults in the kernels, one at a time, and lists those that the tests of CI's default form miss.

The faults are in scripts/faults. The checkout and the installed package are not changed. Faults on the CPU need CMake
and pybind11. It exits with 1 if a fault survives that is not known to be harmless.
"""

import argparse
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

ROOT = Path(__file__).parents[1]
TESTS = {
    "cuda": [
        "tests/backends/conformance",
        *(f"tests/backends/cuda/kernels/test_{name}.py" for name in ("execution", "sparse_kernels")),
    ],
    "cpu": ["tests/backends/conformance", "tests/backends/cpu"],
}
HANG_SECONDS = 300
_NO_TESTS = 5  # pytest's exit status.
_CHANGE = re.compile("«(.*)→(.*)»", re.DOTALL)
_SWITCH = '#include <cstdlib>\ninline const int planted_fault = std::atoi(std::getenv("PLANTED_FAULT"));\n'


class Fault(NamedTuple):
    platform: str
    file: str
    edit: str
    first: str
    family: str = ""
    harmless: str = ""
    needs_bfloat16: bool = False
    call: str = ""
    passes_verification: str = ""

    def __str__(self) -> str:
        return f"{self.file}: {' '.join(self.edit.split())}"

    @property
    def path(self) -> Path:
        return Path("csrc", self.platform, "kernels", self.file)

    def planted_in(self, text: str, form: str = r"\2") -> str:
        """Applies the edit to `text`. In the template `form`, group 1 is the correct text and 2 the faulty one."""
        original = _CHANGE.sub(r"\1", self.edit)
        if text.count(original) != 1:
            raise ValueError(f"{self.path} has {text.count(original)} places like `{original}`. Update scripts/faults.")
        return text.replace(original, _CHANGE.sub(form, self.edit))

    def planted_in_cuda(self) -> AbstractContextManager[object]:
        """A context manager within which NVRTC compiles the faulty source."""
        from jax_attn._backends.cuda import nvrtc

        faulty = nvrtc.sources() | {self.file: self.planted_in(nvrtc.sources()[self.file])}
        return mock.patch.object(nvrtc, "sources", lambda: faulty)

    def is_selected(self, number: int, names: list[str]) -> bool:
        """Whether `names` has this fault's number, platform or file. An empty list selects every fault."""
        return not names or bool({str(number), self.platform, self.file, self.path.name} & set(names))


FAULTS = [
    Fault(platform, file, **fields)
    for platform in TESTS
    for file, faults in tomllib.loads((ROOT / f"scripts/faults/{platform}.toml").read_text(encoding="utf-8")).items()
    for fields in faults
]


def has_bfloat16_products() -> bool:
    from jax_attn._extension import native

    return any(name.endswith("_bf16") for name in native.cpu.runnable_variants())


def copy_with_every_cpu_fault(scratch: Path) -> None:
    """Copies the sources, with each fault behind a switch that `switch.h` reads from the variable PLANTED_FAULT."""
    shutil.copytree(ROOT / "csrc", scratch / "csrc")
    shutil.copy(ROOT / "CMakeLists.txt", scratch)
    (scratch / "switch.h").write_text(_SWITCH)
    for number, fault in enumerate(FAULTS):
        if fault.platform == "cpu":
            file = scratch / fault.path
            file.write_text(fault.planted_in(file.read_text(), rf"(planted_fault == {number} ? (\2) : (\1))"))


def build_with_every_cpu_fault(scratch: Path) -> None:
    copy_with_every_cpu_fault(scratch)
    pybind11 = subprocess.check_output([sys.executable, "-m", "pybind11", "--cmakedir"], text=True).strip()
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11}"]
    options += [f"-DCMAKE_CXX_FLAGS=-O1 -include {scratch / 'switch.h'}"]
    for command in (["-S", scratch, "-B", scratch, *options], ["--build", scratch, "-j", str(os.cpu_count())]):
        subprocess.run(["cmake", *command], check=True, stdout=subprocess.DEVNULL)


def first_failing_test(number: int, scratch: Path) -> str | None:
    """The name of the first test that fails with this fault, or None. Raises if that test also fails without it."""
    fault = FAULTS[number]
    backend = "cpu" if fault.platform == "cpu" else f"cuda_{fault.family}-simulated"
    environment = os.environ | {"PLANTED_FAULT": str(number), "JAX_ATTN_CACHE_DIR": str(scratch / f"kernels{number}")}
    for tests, marks in ((fault.first, "not sweep"), (fault.first, "sweep"), (f"not ({fault.first})", "not sweep")):
        command = [sys.executable, __file__, "--inside", str(scratch), *TESTS[fault.platform], "-x", "-v", "--tb=line"]
        command += ["-m", marks, "-k", f"({backend} or not (simulated or xla or cpu or hardware)) and ({tests})"]
        command += ["-o", f"faulthandler_timeout={HANG_SECONDS}", "-o", "faulthandler_exit_on_timeout=true"]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        started = re.findall(r"^(tests/\S+::\w+(?:\[.*\])?) (?:[A-Z]+ |$)", result.stdout, re.MULTILINE)
        if result.returncode == _NO_TESTS:
            continue
        if not started or "NVRTC could not compile" in result.stdout:
            raise RuntimeError(f"Fault {number} could not be tried:\n{result.stdout}{result.stderr}")
        if result.returncode:
            if not passes(started[-1]):
                raise RuntimeError(f"{started[-1]} fails with no fault planted. Mend it first.")
            return started[-1].partition("::")[2]
    return None


@functools.cache
def passes(test: str) -> bool:
    return not subprocess.run(
        [sys.executable, "-m", "pytest", "-m", "", test], cwd=ROOT, capture_output=True
    ).returncode


def run_tests_with(fault: Fault, scratch: Path, arguments: list[str]) -> int:
    import pytest

    if fault.platform == "cpu":
        spec = importlib.util.spec_from_file_location("jax_attn._native", next(scratch.glob("_native.*")))
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        return pytest.main(arguments)
    with fault.planted_in_cuda():
        return pytest.main(arguments)


def main() -> int:
    if sys.argv[1:2] == ["--inside"]:
        return run_tests_with(FAULTS[int(os.environ["PLANTED_FAULT"])], Path(sys.argv[2]), sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cuda, cpu, names of files or numbers of faults (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many to try at once")
    flags = parser.parse_args()
    chosen = [number for number, fault in enumerate(FAULTS) if fault.is_selected(number, flags.only)]
    if not chosen:
        parser.error(f"no fault matches {' '.join(flags.only)}")
    for number in [n for n in chosen if FAULTS[n].needs_bfloat16 and not has_bfloat16_products()]:
        print(f"{number:3} {FAULTS[number]}\n      not tried: this processor has no bfloat16 products")
        chosen.remove(number)

    def survives(number: int) -> bool:
        test = first_failing_test(number, Path(scratch))
        print(f"{number:3} {FAULTS[number]}\n      {f'caught by {test}' if test else 'MISSED'}", flush=True)
        return test is None

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(flags.jobs) as pool:
        if any(FAULTS[number].platform == "cpu" for number in chosen):
            build_with_every_cpu_fault(Path(scratch))
        missed = [FAULTS[n] for n, survived in zip(chosen, pool.map(survives, chosen), strict=True) if survived]
    print(f"\n{len(chosen) - len(missed)} caught, {len(missed)} missed")
    for fault in missed:
        print(f"  {fault}\n    {fault.harmless or 'NOT KNOWN TO BE HARMLESS'}")
    return int(not all(fault.harmless for fault in missed))


if __name__ == "__main__":
    sys.exit(main())
