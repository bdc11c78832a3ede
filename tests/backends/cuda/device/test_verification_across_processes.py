"""What a verdict means for later processes, and for the other processes of a job."""

import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from support.stand_in_driver import Machine, start

pytestmark = [
    pytest.mark.usefixtures("verifying"),
    pytest.mark.skipif(not start.driver, reason="needs the stand-in's faults, and its list of launches"),
]
CHECKED = ["sm90"] * 4  # One kernel's samples.


def launch(*flags, variables=None, **machine):
    environment = os.environ | {"STAND_IN_GPU": json.dumps(dataclasses.asdict(Machine(gpus=2, **machine)))}
    command = [sys.executable, "-m", "support.cuda.one_process", *map(str, flags)]
    return subprocess.Popen(command, env=environment | (variables or {}), stdout=subprocess.PIPE, text=True)


def answer_of(process):
    try:
        printed = process.communicate(timeout=280)[0]
    finally:
        process.kill()
    return json.loads(printed.splitlines()[-1]) if process.returncode == 0 else {"status": process.returncode}


def run(*flags, **more):
    return answer_of(launch(*flags, **more))


def assert_falls_back(found, reason):
    assert found["is_right"] and set(found["launches"]) == {"sm80"}
    assert len(found["warnings"]) == 1 and reason in found["warnings"][0]


def test_later_processes_run_nothing_until_the_driver_changes():
    first, second, third = run(), run(), run(driver="590.1")
    assert first["launches"] == third["launches"] == [*CHECKED, "sm90"] and second["launches"] == ["sm90"]
    assert all(each["is_right"] and not each["warnings"] for each in (first, second, third))


def test_with_no_cpu_device_the_reference_runs_on_the_gpu():
    found = run("--fault", "HOPPER", variables={"JAX_PLATFORMS": "cuda"})
    assert found["is_right"] and len(found["warnings"]) == 1 and "gave wrong results" in found["warnings"][0]


@pytest.mark.parametrize(("kind", "reason"), [("hang", "hung"), ("fault", "broke the CUDA context")])
def test_a_hang_or_a_fault_is_stored_and_the_next_process_falls_back(kind, reason):
    broken = {kind: "sm90_forward"}
    error = run("--hang-seconds", 3 if kind == "hang" else 0, **broken)["error"]
    assert reason in error and "The verdict is stored, so start it again" in error
    assert_falls_back(run(**broken), reason)


def test_a_kernel_that_ends_the_process_is_vetoed_by_the_next():
    assert run(abort="sm90_forward") == {"status": 134}
    assert_falls_back(run("--hang-seconds", 8, abort="sm90_forward"), "ended the process")


def test_tune_stops_at_a_fault_that_breaks_the_context_and_keeps_clear_of_a_known_one(tmp_path):
    broken = {"fault": "sm90_forward", "variables": {"JAX_ATTN_TUNING_FILE": str(tmp_path / "tuning.json")}}
    found = run("--tune", **broken)
    assert "`tune` has stopped, since the forward pass of cuda_sm90" in found["error"] and len(found["launches"]) == 1
    assert "broke the CUDA context" in run(**broken)["error"]
    found = run("--tune", **broken)
    assert found["is_right"] and not found["warnings"] and set(found["launches"]) == {"sm80"}


def test_the_persistent_cache_holds_no_program_that_would_skip_a_check_or_a_warning(tmp_path, verifying):
    """On an Auto mesh, kernels are chosen only after the cache has been asked. Each process is in a new container."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def on_the_mesh(*flags, **variables):
        shutil.rmtree(verifying / "verdicts", ignore_errors=True)
        return run("--mesh", *flags, variables=cache | variables)

    assert not on_the_mesh("--fault", "HOPPER", JAX_ATTN_VERIFY="0")["is_right"]
    assert "unverified" in on_the_mesh("--fault", "HOPPER", "--check-fails")["warnings"][0]
    for _ in range(2):
        found = on_the_mesh("--fault", "HOPPER")
        assert found["is_right"] and len(found["warnings"]) == 1 and "gave wrong results" in found["warnings"][0]
    assert on_the_mesh()["launches"] == [*CHECKED, "sm90", "sm90"]
    assert on_the_mesh()["launches"] == ["sm90", "sm90"]  # From the cache, since it passed on this kind of machine.


def job(*hosts):
    """Runs one process for each host, which is a pair of command-line flags and environment variables."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    processes = [launch("--job", address, rank, *flags, variables=own) for rank, (flags, own) in enumerate(hosts)]
    return [answer_of(process) for process in processes]


def test_with_several_processes_a_veto_is_an_error():
    for found in job(*[(["--fault", "HOPPER"], {})] * 2):
        assert "gave wrong results" in found["error"] and "With several processes it does not" in found["error"]
        assert set(found["launches"]) <= {"sm90"}


def test_a_host_without_nvrtc_does_not_fall_back_alone():
    healthy, lacking = job(([], {}), (["--without-nvrtc"], {}))
    assert healthy["is_right"] and "Process 1 cannot compile" in lacking["error"]


@pytest.mark.parametrize(
    ("other", "subject"),
    [((["--fault", "HOPPER"], {}), "jax_attn's source"), (([], {"JAX_ATTN_VERIFY": "0"}), "JAX_ATTN_VERIFY")],
    ids=["source", "setting"],
)
def test_hosts_that_would_compile_different_programs_say_so(other, subject):
    errors = [found.get("error", "") for found in job(([], {}), other)]
    assert sum(f"would compile different programs: {subject} is" in error for error in errors) == 1


def test_hosts_with_different_tuning_files_run_the_same_kernels(tmp_path):
    label = ", ".join(f"{name} bfloat16[2,130,1,16]" for name in ("query", "key", "value"))
    settings = {"keys": 64, "packed_heads": 1, "queries": 128, "splits": 1, "threads": 128}
    winners = {label: {"forward": {"implementation": "cuda_sm80", "settings": settings}}}
    (tmp_path / "tuning.json").write_text(json.dumps({"format": 1, "devices": {"Stand-in GPU": winners}}))
    tuned = {"JAX_ATTN_TUNING_FILE": str(tmp_path / "tuning.json"), "JAX_ATTN_VERIFY": "0"}
    assert run(variables=tuned)["launches"] == ["sm80"]

    first, second = job(([], {"JAX_ATTN_VERIFY": "0"}), ([], tuned))
    assert first["launches"] == second["launches"] and first["is_right"] and second["is_right"]
    (warning,) = first["warnings"] + second["warnings"]
    assert "differs from the one that the job began with" in warning
