"""Each program gives right results when launched directly, captured, replayed, and taken from the persistent cache."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn.__main__ import _main as main
from jax_attn._core.verification.comparison import ALWAYS_CAPTURE
from jax_attn._tools.cli import check
from support.cuda.programs import OPTIONS, PROGRAMS, backward
from support.harness import HARDWARE, assert_matches_reference, make_inputs
from support.stand_in_driver import start

stand_in = start.driver  # None on a real GPU.


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_graphs_are_replayed_with_new_inputs(backend, devices, program):
    with program.mesh(devices):
        function = jax.jit(program.function, compiler_options=ALWAYS_CAPTURE)
        kept = []  # So that each run has new addresses, and XLA must update its graph.
        for seed in range(3):
            launched = len(stand_in.launched) if stand_in else 0
            inputs = program.inputs(seed)
            kept.append((arrays := program.placed(inputs), function(arrays)))
            assert_matches_reference(backend, jax.device_get(kept[-1][1]), inputs | OPTIONS)
    if stand_in:
        ours = [launch for launch in stand_in.launched[launched:] if launch.name.startswith("jax_attn")]
        assert {launch.device for launch in ours} == {device.id for device in devices}
        assert all(backend.implementation.removeprefix("cuda") in launch.name and launch.in_graph for launch in ours)


@pytest.mark.sweep
def test_a_reproducible_grid_of_over_a_thousand_blocks(backend):
    """More blocks than any GPU holds at once wait for one another, and each replay starts their counters again."""
    length, heads = (160, 512) if stand_in else (2048, 64)  # Two tiles of keys a head, or sixteen.
    inputs = make_inputs(1, length, heads=heads, dtype=jnp.bfloat16)
    attention = functools.partial(jax_attn.dot_product_attention, is_causal=True, reproducible=True)
    function, arrays = (
        jax.jit(functools.partial(backward, attention=attention), compiler_options=ALWAYS_CAPTURE),
        jax.device_put(inputs),
    )
    first, *others = (jax.device_get(function(arrays)) for _ in range(2 if stand_in else 20))
    assert all(other[name].tobytes() == x.tobytes() for other in others for name, x in first.items())

    got, inputs = ({name: x[:, :, [0, -1]] for name, x in each.items()} for each in (first, inputs))  # Two heads.
    assert_matches_reference(backend, got, inputs | OPTIONS)
    if stand_in:
        assert next(launch for launch in stand_in.launched[::-1] if "backward" in launch.name).blocks > 1000


FROM_THE_CACHE = """
import hashlib, json, sys
import jax, jax_attn
from support.cuda.programs import PROGRAMS

events, found = [], {}
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for name, program in PROGRAMS.items():
    for devices in {1, min(4, jax.device_count())}:
        with program.mesh(jax.devices()[:devices]):
            arrays = program.placed(program.inputs(0))
            events.clear()
            compiled = jax.jit(program.function).lower(arrays).compile()
            results = jax.device_get(compiled(arrays))
        results.pop("d_query", None)  # Its sums have no fixed order.
        digest = hashlib.sha256(b"".join(x.tobytes() for x in results.values())).hexdigest()
        found[f"{name} on {devices}"] = "/jax/compilation_cache/cache_hits" in events, digest
print(json.dumps(found))
"""


@pytest.mark.sweep
def test_another_process_gets_the_same_results_from_the_persistent_cache(tmp_path):
    def run():
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, "-c", FROM_THE_CACHE]
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[3], env=environment)
        return json.loads(printed.splitlines()[-1])

    first = run()
    assert not any(hit for hit, _ in first.values())
    assert run() == {name: [True, digest] for name, (_, digest) in first.items()}


@pytest.mark.skipif(not stand_in, reason="changes the stand-in's driver")
def test_check_sees_a_fault_that_only_a_replay_has(monkeypatch, capsys):
    memset = stand_in.cuMemsetD8Async

    def left_out_of_graphs(address, value, count, stream):
        if stream not in stand_in.captures:
            memset(address, value & 0xFF, count, stream)

    command = ["check", "--implementation", HARDWARE[-1].implementation]
    monkeypatch.setattr(check, "CALLS", [check._call(batch=1, query_length=150, head_dim=64, options=("causal",))])
    assert main(command) == 0
    monkeypatch.setattr(stand_in, "cuMemsetD8Async", left_out_of_graphs)
    jax.clear_caches()
    assert main(command) == 1
    assert "of a graph's replay" in capsys.readouterr().out.splitlines()[-3]


def test_keys_are_split_for_the_multiprocessors_that_the_device_has(gpus):
    """CI's stand-in has the 16 of a small MIG slice."""
    query, key = (jax.ShapeDtypeStruct((1, length, 1, 128), np.float16) for length in (128, 2**20))
    details = jax_attn.explain(query, key, key).details[0]
    assert f"keys split {min(128, gpus[0].core_count * (1 if 'wgmma' in details else 2))} ways" in details
