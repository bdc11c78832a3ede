"""`python -m jax_attn info`, `check` and `compile`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jax_attn
from jax_attn.__main__ import _main as main
from jax_attn._backends.cpu import backend as cpu
from jax_attn._backends.cuda import nvrtc
from jax_attn._extension import native
from jax_attn._problem.operands import KEY
from jax_attn._tools.cli import check, info

needs_nvrtc = pytest.mark.skipif(nvrtc.unavailable() is not None, reason="needs NVRTC")


@needs_nvrtc
@pytest.mark.slow
def test_info(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_ATTN_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "jax_attn", "info", "--arch", "sm_90", "--head-dim", "256", "--causal"]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    for fact in (jax.__version__, nvrtc.path(), str(tmp_path), "cpu devices", "D=256", "cuda_sm90 would run"):
        assert fact in text


@needs_nvrtc
def test_the_precision_flag_reaches_the_call(capsys):
    assert main(["info", "--arch", "sm_80", "--dtype", "float32", "--precision", "highest"]) == 0
    assert "split TF32" in capsys.readouterr().out


def test_info_names_the_folder_of_the_package(capsys):
    assert main(["info"]) == 0
    folder = re.search(r"^package +(.*)", capsys.readouterr().out, re.MULTILINE)[1]
    assert Path(folder, "_tools/explain.py") == Path(jax_attn.explain.__code__.co_filename)


@pytest.mark.parametrize(
    ("flag", "shape"), [("--causal", (3, 5, 2, 8)), ("--time-major", (5, 3, 2, 8)), ("--heads-first", (3, 2, 5, 8))]
)
def test_a_layout_flag_reaches_the_call(flag, shape, monkeypatch, capsys):
    def explain(*, arch, **arguments):
        return jax_attn.dot_product_attention(**arguments).shape

    monkeypatch.setattr(info, "explain", explain)
    assert main(f"info --batch 3 --query-length 5 --heads 2 --head-dim 8 --segments --shared-keys {flag}".split()) == 0
    assert f"{flag[2:]}:\n{shape}" in capsys.readouterr().out


def test_info_without_nvrtc_gives_the_remedy(monkeypatch, capsys):
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 1))
    monkeypatch.setattr(nvrtc, "path", lambda: "libnvrtc.so.12")
    assert main(["info", "--arch", "sm_80"]) == 0
    assert re.search(r"nvrtc +.*too old.*pip install(?s:.*)blockwise would run", capsys.readouterr().out)


@pytest.mark.slow
def test_check_passes_for_every_build(capsys):
    assert main(["check"]) == 0
    text = capsys.readouterr().out
    assert all(text.count(f"cpu ({name})") == len(check.CALLS) for name in native.cpu.runnable_variants())


def test_check_fails_on_a_wrong_gradient(monkeypatch, capsys):
    def wrong(*arguments, backward=cpu.Cpu.backward):
        gradients = backward(*arguments)
        return gradients | {KEY.gradient: gradients[KEY.gradient] * 1.001}

    monkeypatch.setattr(cpu.Cpu, "backward", wrong)
    monkeypatch.setattr(check, "CALLS", [check._call(query_length=37, head_dim=8, dtype="float32")])
    assert main(["check"]) == 1
    text = capsys.readouterr().out
    assert re.search(r"cpu \(portable\) +MISMATCH: error 1.0e-03 in d_key", text)
    assert re.search(r"xla \(cpu\) +ok", text)
    assert main(["check", "--implementation", "xla"]) == 0
    assert "1 passed, 0 failed, 0 skipped" in capsys.readouterr().out


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this machine has a GPU")
def test_checking_an_implementation_that_has_no_device_is_an_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--implementation", "cuda_sm90"])
    assert "--implementation cuda_sm90 cannot run on cpu" in capsys.readouterr().err


@needs_nvrtc
def test_compile_writes_each_kernel_and_prints_its_resources(tmp_path, capsys):
    flags = "compile --arch sm_86 --head-dim 192 --value-head-dim 128 --dtype bfloat16 --causal --out".split()  # noqa: SIM905
    assert main([*flags, str(tmp_path / "kernels")]) == 0
    text = capsys.readouterr().out
    for name in ("jax_attn_sm80_forward_bfloat16_d192_128_with_remainder", "jax_attn_sm80_backward_bfloat16_d192_128"):
        assert re.search(rf"{name} +\| sm_86 +\| +\d+ \| +\d+ \| +0 \| +0 \| +\d+ \|", text)
        assert ".target sm_86" in (tmp_path / "kernels" / f"{name}.ptx").read_text()
        assert (tmp_path / "kernels" / f"{name}.cubin").read_bytes().startswith(b"\x7fELF")


@needs_nvrtc
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("compile --arch hopper", "such as 'sm_86'"),
        ("compile --arch sm_75", "need Ampere"),
        ("compile --arch sm_80 --latent", "Pass --indices too"),
        ("compile --arch sm_80 --indices 9 --alibi", "takes no `alibi_slopes`"),
        ("compile --arch sm_80 --indices 9 --forward-mode", "no tangent kernel"),
        ("compile --arch sm_990", "does not know sm_990"),
        ("compile --arch sm_80 --head-dim 584", "head dims go up to 576"),
        ("compile --arch sm_90a --dtype float32", "only bfloat16 and float16"),
        ("compile --arch sm_80 --caus", "unrecognized"),
        ("info --heads 6 --key-heads 4", "--heads must be a multiple of --key-heads"),
        ("check --implementation fast", "invalid choice"),
        ("info --time-major --heads-first", "not allowed with argument --time-major"),
        ("tune --defaults --heads-first", "Pass only their sizes"),
        ("info --batch 0", "needs a positive integer"),
        ("info --batch 3000000000 --lengths", "Pass a smaller --batch"),
        ("info --query-length 3000000000 --lengths", "Pass a smaller --batch, --query-length"),
        ("compile --arch sm_80 --key-length 3000000000 --lengths", "--key-length"),
        ("compile --arch sm_80 --out /dev/null", "--out cannot make the folder /dev/null"),
    ],
)
def test_bad_flags_end_with_a_message(flags, message, capsys):
    with pytest.raises(SystemExit) as end:
        main(flags.split())
    assert end.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("failure", [RuntimeError("Unable to initialize backend"), AssertionError()], ids=repr)
@pytest.mark.parametrize("command", ["info", "check", "bench"])
def test_a_jax_that_cannot_start_ends_with_a_message(command, failure, monkeypatch, capsys):
    def fail(*arguments, **options):
        raise failure

    monkeypatch.setattr(jax, "local_devices", fail)
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert re.search(f"JAX cannot start.*{failure}.*JAX_PLATFORMS", capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this machine has a GPU")
def test_asking_jax_for_a_gpu_that_is_not_there_ends_with_a_message():
    command, environment = [sys.executable, "-m", "jax_attn", "info"], os.environ | {"JAX_PLATFORMS": "cuda"}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 2 and "JAX cannot start on cuda" in ended.stderr


@needs_nvrtc
@pytest.mark.slow
def test_compile_shows_a_users_functions(tmp_path, monkeypatch, capsys):
    text = "shift = lambda s, b, h, q, k: s + 0.5 * (q - k)\nodd = lambda b, h, q, k: (q ^ k) > 3\n"
    (tmp_path / "own_functions.py").write_text(text.replace("(q - k)", "(q - k).astype('float32')"))
    monkeypatch.syspath_prepend(tmp_path)
    command = ["compile", "--arch", "sm_80", "--head-dim", "16", "--score-mod", "own_functions:shift"]
    assert main([*command, "--mask-mod", "own_functions:odd"]) == 0
    assert re.search(
        r"(?s)ScoreWithDerivative score_mod.*per_diagonal.*bool mask_mod.* \^ .*function_gradient",
        capsys.readouterr().out,
    )
    for flags, message in [
        (["--mask-mod", "own_functions:shift"], "must be a function of"),
        (["--mask-mod", "own_functions:x"], "MODULE:NAME"),
        (["--relative-bias"], "Pass one of them"),
    ]:
        with pytest.raises(SystemExit):
            main([*command, *flags])
        assert message in capsys.readouterr().err
