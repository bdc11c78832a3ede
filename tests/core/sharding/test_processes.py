"""What reaches beyond one process: the persistent compilation cache, exported programs, and several hosts."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_same,
    both_passes,
    every_option,
    gradients,
    make_mesh,
    placed,
    plain,
    sweep,
)

pytestmark = pytest.mark.interface

EXAMPLE = Path(__file__).parents[3] / "examples/train_sharded.py"
ALLOWED = [
    jax.export.DisabledSafetyCheck.custom_call(target)
    for target in ("jax_attn_cpu_forward", "jax_attn_cpu_backward", "jax_attn_cuda_launch_v1")
]


def start(code, *arguments, devices):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def answers(*processes):
    """The last line of each, as JSON."""
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


CACHED = """
import importlib.util, json, sys
import jax, numpy as np

# The kernels' sources are read from a copy, which the test edits.
kernels = importlib.util.spec_from_file_location("jax_attn._backends.cuda.kernels", sys.argv[2] + "/__init__.py")
sys.modules[kernels.name] = importlib.util.module_from_spec(kernels)
import jax_attn

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
step = jax.jit(jax.grad(lambda x: jax_attn.dot_product_attention(x, x, x, is_causal=True).sum()))
x = np.random.default_rng(0).standard_normal((4, 32, 4, 8), np.float32)
found = {}
for name in ("one device", "Auto", "Explicit"):
    if name != "one device":
        mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType[name],) * 2)
        x = jax.device_put(np.asarray(x), jax.NamedSharding(mesh, jax.P("data", None, "model")))
    events.clear()
    compiled = step.lower(x).compile()
    found[name] = "/jax/compilation_cache/cache_hits" in events, np.asarray(compiled(x)).tobytes().hex()
with jax_attn.use_implementation("cuda", arch="sm_80"):
    program = step.trace(jax.ShapeDtypeStruct((1, 16, 1, 16), "float16")).lower(lowering_platforms=("cuda",)).as_text()
print(json.dumps([found, program]))
"""


@sweep
@pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC")
def test_the_persistent_cache_hits_until_a_kernel_changes(tmp_path):
    kernels = tmp_path / "kernels"
    for name, text in (nvrtc.sources() | {"__init__.py": ""}).items():
        (kernels / name).parent.mkdir(parents=True, exist_ok=True)
        (kernels / name).write_text(text)

    def hits_and_results():
        ((found, cuda_program),) = answers(start(CACHED, tmp_path / "cache", kernels, devices=4))
        return {name: hit for name, (hit, _) in found.items()}, {result for _, result in found.values()}, cuda_program

    first, second = hits_and_results(), hits_and_results()
    assert not any(first[0].values()) and all(second[0].values())
    assert first[1:] == second[1:]

    # A lowered program holds its cubins. On an Auto mesh they come later, so it holds a digest of the sources.
    header = kernels / "ptx/math.cuh"
    header.write_text(header.read_text().replace("ex2.approx.ftz", "ex2.approx"))
    hits, _, cuda_program = hits_and_results()
    assert not hits["Auto"]
    assert cuda_program != first[2]


WITHOUT_POINTERS = """
import json, sys
import jax, numpy as np
import jax_attn

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
value = jax.device_put(np.tile(np.float32([1, 3]), 2).reshape(2, 2, 1, 1), jax.NamedSharding(mesh, jax.P("data")))
attend = lambda causal: jax.jit(lambda x: jax_attn.dot_product_attention(0 * x, x, x, is_causal=causal))(value)
print(json.dumps([np.asarray(attend(causal))[0].ravel().tolist() for causal in (True, False)]))
"""


def test_calls_that_differ_only_in_an_option_do_not_share_a_cached_program(tmp_path):
    assert answers(start(WITHOUT_POINTERS, tmp_path, devices=2)) == [[[1, 2], [2, 2]]]


@pytest.mark.parametrize("how", ["one device", "explicit", "ring"])
def test_an_exported_program_gives_the_same_gradients(how):
    mesh, spec = make_mesh(EXPLICIT, x=4), jax.P(None, "x") if how == "ring" else jax.P("x")
    attend = functools.partial(jax_attn.dot_product_attention, is_causal=True)
    if how == "ring":
        ring = functools.partial(jax_attn.ring_attention, axis_name="x", is_causal=True)
        attend = jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec)
    arrays = list(plain().values())[:3]
    with jax.set_mesh(None if how == "one device" else mesh):
        arrays = arrays if how == "one device" else placed(mesh, spec, *arrays)
        step = jax.jit(gradients(attend))
        stored = jax.export.export(step, disabled_checks=ALLOWED)(*arrays).serialize()
        for got, expected in zip(jax.export.deserialize(stored).call(*arrays), step(*arrays), strict=True):
            np.testing.assert_array_equal(got, expected)


def symbolic_step(without):
    """A function of every array but the dropout key, a maker of its arguments, and their symbolic types."""

    def arrays_of(*sizes):
        return {name: x for name, x in every_option(*sizes, without=without).items() if isinstance(x, np.ndarray)}

    static = {name: x for name, x in every_option(without=without).items() if not isinstance(x, np.ndarray)}
    symbols = dict(zip((3, 5, 7), jax.export.symbolic_shape("b, t, s"), strict=True))
    types = {
        name: jax.ShapeDtypeStruct([symbols.get(size, size) for size in x.shape], x.dtype)
        for name, x in arrays_of(*symbols).items()
    }
    return jax.jit(functools.partial(both_passes, jax_attn.dot_product_attention, static)), arrays_of, types


@pytest.mark.parametrize("without", [(), pytest.param(("query_seq_lengths", "key_value_seq_lengths"), marks=sweep)])
@pytest.mark.parametrize("implementation", ["cpu", pytest.param("xla", marks=sweep)])
@pytest.mark.slow
def test_an_export_with_symbolic_sizes(implementation, without):
    step, arrays_of, types = symbolic_step(without)
    with jax_attn.use_implementation(implementation), jax.default_device(jax.devices("cpu")[0]):
        exported = jax.export.export(step, platforms=["cpu"], disabled_checks=ALLOWED)(types)
        for arrays in (arrays_of(2, 6, 12), arrays_of(3, 70, 90)):
            assert_same(jax.device_get(exported.call(arrays)), jax.device_get(step(arrays)))


def test_cuda_declines_symbolic_sizes():
    step, _, types = symbolic_step(())
    with jax_attn.use_implementation("cuda", arch="sm_90"), pytest.raises(NotImplementedError, match="symbolic"):
        jax.export.export(step, platforms=["cuda"], disabled_checks=ALLOWED)(types)


def test_exporting_from_an_auto_mesh_is_refused():
    arrays = placed(make_mesh(AUTO, x=4), jax.P("x"), *list(plain().values())[:3])
    with pytest.raises((ValueError, NotImplementedError), match=r"CustomSPMDPartitioning|callbacks"):
        jax.export.export(jax.jit(jax_attn.dot_product_attention), disabled_checks=ALLOWED)(*arrays)


TRAINING = """
import json, runpy, sys
import jax

example, address, processes, rank, *flags = sys.argv[1:]
if processes != "1":
    jax.distributed.initialize(address, int(processes), int(rank), coordinator_bind_address=address)
print(json.dumps(runpy.run_path(example)["main"](flags)["jax_attn"].losses.tolist()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--mesh 2 2", "--mesh 1 1 --context 4 --context-method zigzag"])
def test_two_processes_train_as_one_does(flags):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    flags = f"{flags} --steps 4 --layers 1 --sequence-length 64 --head-dim 8".split()
    roles = [(1, 0), (2, 0), (2, 1)]
    alone, *together = answers(
        *(start(TRAINING, EXAMPLE, address, *role, *flags, devices=4 // role[0]) for role in roles)
    )
    assert alone[-1] < alone[0] - 0.1
    np.testing.assert_allclose(together, [alone] * 2, rtol=1e-5)
