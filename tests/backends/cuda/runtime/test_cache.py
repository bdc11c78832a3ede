import errno
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import jax_attn
from jax_attn._backends.cuda import cache, nvrtc

SOURCE = 'extern "C" __global__ void store(int* x) { *x = 1234; }'


def compile_afresh():
    """Compiles as a new process would, with nothing in memory."""
    kernel = nvrtc._compile_kernel.__wrapped__(SOURCE, "store", "sm_80", ())
    return kernel.digest, kernel.cubin, kernel.ptx, kernel.registers


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_ATTN_CACHE_DIR", str(tmp_path / "new" / "folder"))
    monkeypatch.setattr(cache, "_log_once", functools.cache(cache._log_once.__wrapped__))
    return tmp_path / "new" / "folder"


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_ATTN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return compile_afresh()


def test_the_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    for name in ("JAX_ATTN_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert cache.folder() == Path("/home/someone/.cache/jax_attn")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert cache.folder() == Path("/caches/jax_attn")
    monkeypatch.setenv("JAX_ATTN_CACHE_DIR", "~/kernels")
    assert cache.folder() == Path("/home/someone/kernels")


def test_a_second_process_does_not_compile(folder, right, monkeypatch):
    compile_afresh()
    monkeypatch.delattr(nvrtc, "_run_nvrtc")
    assert compile_afresh() == right


DAMAGE = {
    "empty": lambda entry: b"",
    "truncated": lambda entry: entry[:-1],
    "one bit": lambda entry: entry[:-99] + bytes([entry[-99] ^ 1]) + entry[-98:],
    "zeros": lambda entry: bytes(len(entry)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_replaced(folder, right, damage):
    compile_afresh()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load(entry.name) is None
    assert compile_afresh() == right
    assert cache.load(entry.name) is not None


def test_an_entry_under_another_name_is_not_taken(folder):
    cache.store("first", b"payload")
    (folder / "first").rename(folder / "second")
    assert cache.load("second") is None


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_folder_that_takes_no_writes_is_reported_once(folder, right, monkeypatch, caplog, code):
    # Permissions would not stop the root user, so the write itself is made to fail.
    def write_bytes(path, content):
        if code == errno.ENOSPC:
            path.write_text("the part that fitted")
        raise OSError(code, os.strerror(code), str(path))

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert compile_afresh() == compile_afresh() == right
    assert not list(folder.iterdir())
    (message,) = caplog.messages
    assert f"{folder}: {os.strerror(code)}" in message and "JAX_ATTN_CACHE_DIR" in message


def test_a_folder_that_cannot_be_made(folder, right, caplog):
    folder.parent.write_text("a file is in the way")
    assert compile_afresh() == right
    assert "Not a directory" in caplog.text


def test_a_user_with_no_home(folder, right, monkeypatch, caplog):
    monkeypatch.setenv("JAX_ATTN_CACHE_DIR", "~/kernels")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert compile_afresh() == right
    assert "home directory" in caplog.text


EIGHT_PROCESSES = """
import os, sys, types

# The package's own __init__ would import JAX, which is slow and does not survive a fork.
sys.modules["jax_attn"] = package = types.ModuleType("jax_attn")
package.__path__ = [sys.argv[1]]
from jax_attn._backends.cuda import cache, nvrtc

nvrtc.version()
gate, opener = os.pipe()
for number in range(8):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        digest = nvrtc._compile_kernel(sys.argv[2], "store", "sm_80", ()).digest
        whole = True
        for _ in range(20):  # Once an entry exists, a reader finds it whole, whoever is replacing it.
            cache.store("contested", bytes([number]) * 200_000)
            whole &= cache.load("contested") is not None
        os.write(1, f"{digest} {whole}\\n".encode())
        os._exit(0)
os.close(opener)
for _ in range(8):
    os.wait()
"""


def test_eight_processes_at_once(folder, right):
    command = [sys.executable, "-P", "-c", EIGHT_PROCESSES, str(Path(jax_attn.__file__).parent), SOURCE]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout
    assert output.splitlines() == [f"{right[0]} True"] * 8
    assert len(list(folder.iterdir())) == 2
    assert compile_afresh() == right
