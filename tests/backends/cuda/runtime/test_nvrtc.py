import ctypes
import functools
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda import pathfinder

from jax_attn._backends.cuda import driver, nvrtc
from support.stand_in_driver.libraries import compile_cpp

STORE = 'extern "C" __global__ void store(int* x) { *x = VALUE; }'


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "_compile_kernel", functools.cache(nvrtc._compile_kernel.__wrapped__))


@pytest.fixture
def headers(monkeypatch, tmp_path):
    """Stands in for the package of kernel sources."""
    monkeypatch.setattr("jax_attn._backends.cuda.kernels.__file__", str(tmp_path / "__init__.py"))
    return tmp_path


def store(value, arch="sm_80"):
    return nvrtc.compile_kernel(STORE.replace("VALUE", str(value)), "store", arch)


def test_a_kernel_has_its_code_and_its_resources():
    kernel = store(1234, "sm_90a")
    assert kernel.cubin.startswith(b"\x7fELF")
    assert ".target sm_90a" in kernel.ptx and "1234" in kernel.ptx and "\0" not in kernel.ptx
    assert f"Used {kernel.registers} registers" in kernel.log
    assert (kernel.spill_bytes, kernel.stack_bytes, kernel.advisories, kernel.parameter_bytes) == (0, 0, (), None)
    assert f"V{'.'.join(map(str, nvrtc.version()))}\n" in kernel.ptx


def test_kernels_are_equal_when_their_code_is():
    assert len({store(1), store("2 - 1"), store(2), store(1, "sm_86")}) == 3


def test_spills_are_those_of_the_named_entry():
    source = """
    extern "C" __global__ void light(float* x) { *x = 0; }
    extern "C" __global__ void __maxnreg__(24) heavy(volatile float* x) {
      float held[48];
      _Pragma("unroll") for (int i = 0; i < 48; ++i) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 48; ++i) x[i] = held[47 - i];
    }"""
    light, heavy = (nvrtc.compile_kernel(source, name, "sm_80") for name in ("light", "heavy"))
    assert (light.spill_bytes, light.stack_bytes) == (0, 0)
    assert heavy.registers == 24 and heavy.spill_bytes >= 4 * (48 - 24) and heavy.stack_bytes >= 4 * (48 - 24)


def test_an_instruction_that_ptxas_ignores_is_an_advisory():
    source = 'extern "C" __global__ void k() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }'
    (advisory,) = nvrtc.compile_kernel(source, "k", "sm_90a").advisories
    assert "setmaxnreg" in advisory


def test_a_kernel_depends_on_the_headers_that_it_includes_and_no_others(headers):
    (headers / "outer.cuh").write_text('#pragma once\n#include "inner.cuh"\n')
    (headers / "inner.cuh").write_text('#pragma once\n  # include "outer.cuh"\nconstexpr int VALUE = 111;')
    source = f'#include "outer.cuh"\n{STORE}'
    first = nvrtc.compile_kernel(source, "store", "sm_80")
    assert "111" in first.ptx
    (headers / "other.cuh").write_text("not C++")
    assert nvrtc.compile_kernel(source, "store", "sm_80") is first
    (headers / "inner.cuh").write_text("constexpr int VALUE = 222;")
    assert "222" in nvrtc.compile_kernel(source, "store", "sm_80").ptx


def test_another_nvrtc_does_not_share_cache_entries(monkeypatch, tmp_path):
    store(1)
    nvrtc._compile_kernel.cache_clear()
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0, 0))
    store(1)
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.parametrize(
    ("source", "arch", "error", "message"),
    [
        (STORE, "sm_80", RuntimeError, r'(?s)could not compile store .*"VALUE" is undefined'),
        ('#include "absent.cuh"', "sm_80", RuntimeError, "absent.cuh"),
        ("", "sm_1", RuntimeError, "sm_1.*INVALID_OPTION"),
        ("__global__ void store() {}", "sm_80", ValueError, "no `extern \"C\" __global__` function named 'store'"),
    ],
)
def test_a_failure_carries_the_compilers_words(source, arch, error, message):
    with pytest.raises(error, match=message):
        nvrtc.compile_kernel(source, "store", arch)


def test_two_threads_can_be_compiling_at_once(monkeypatch):
    assert not isinstance(nvrtc._library(), ctypes.PyDLL)  # A PyDLL would hold the GIL during each call.
    nvrtc.version()
    both_inside, run_nvrtc = threading.Barrier(2, timeout=60), nvrtc._run_nvrtc

    def run_together(*arguments):
        both_inside.wait()
        return run_nvrtc(*arguments)

    monkeypatch.setattr(nvrtc, "_run_nvrtc", run_together)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(store, (555, 666))
    assert "555" in first.ptx and "666" in second.ptx


@pytest.fixture
def find_nvrtc(monkeypatch):
    """Makes the search for NVRTC start again, with the given function."""
    for name in ("_library", "version"):
        monkeypatch.setattr(nvrtc, name, functools.cache(getattr(nvrtc, name).__wrapped__))
    monkeypatch.setattr(driver, "cuda_version", lambda: None)
    return functools.partial(monkeypatch.setattr, pathfinder, "load_nvidia_dynamic_lib")


def fake_nvrtc(file, major, minor):
    """The search's result for a fake library that only reports its version."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_name("fake.cc").write_text(f"""
        extern "C" int nvrtcVersion(int* major, int* minor) {{ return *major = {major}, *minor = {minor}, 0; }}
        extern "C" const char* nvrtcGetErrorString(int) {{ return ""; }}""")
    compile_cpp(file.with_name("fake.cc"), "-shared", "-fPIC", "-o", file)
    return types.SimpleNamespace(abs_path=file)


@pytest.mark.parametrize(("supported", "major"), [((12, 4), 12), ((13, 0), 13), ((14, 1), 13), (None, 13)])
def test_of_two_nvrtcs_the_driver_decides(find_nvrtc, monkeypatch, tmp_path, supported, major):
    fake_nvrtc(tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 12, 9)
    find_nvrtc(lambda name: fake_nvrtc(tmp_path / "nvidia/cu13/lib/libnvrtc.so.13", 13, 0))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(driver, "cuda_version", lambda: supported)
    assert re.fullmatch(rf"{tmp_path}/.*\.so\.{major}", nvrtc.path())


def test_a_missing_nvrtc_comes_with_the_remedy(find_nvrtc):
    def fail(name):
        raise pathfinder.DynamicLibNotFoundError(f"no lib{name}.so\nand a long list of folders")

    find_nvrtc(fail)
    assert "(no libnvrtc.so)" in nvrtc.unavailable()
    with pytest.raises(RuntimeError, match="pip install --upgrade nvidia-cuda-nvrtc"):
        store(1)


def test_an_old_nvrtc_comes_with_the_remedy(find_nvrtc, tmp_path):
    find_nvrtc(lambda name: fake_nvrtc(tmp_path / "libnvrtc.so.12", 12, 8))
    with pytest.raises(RuntimeError, match=r"NVRTC 12\.8 at .*libnvrtc.so.12 is too old.*pip install"):
        store(1)


@pytest.mark.parametrize(("version", "usable"), [((12, 9, 41), False), ((12, 9, 86), True), ((13, 0, 48), True)])
def test_cuda_12_9_1_is_the_oldest(monkeypatch, version, usable):
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    assert (nvrtc.unavailable() is None) == usable
