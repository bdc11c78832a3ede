"""What XLA's GPU compiler launches around the kernels, and in which order. All tests but one only compile."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jax_attn
from support.cuda.programs import backward
from support.harness import HARDWARE, assert_matches_reference, make_inputs
from support.stand_in_driver import start

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (?:\(.*?\)|\S+) ([\w-]+)\((.*)", re.MULTILINE)
_LAUNCHES_NOTHING = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


def computations(function, *arguments):
    """Maps each HLO computation's name to its scheduled instructions, as (name, operation, remaining text)."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    named = ((re.match(r"\s*(ENTRY|%\S+)", part), part) for part in text.split("\n\n"))
    return {name[1]: _INSTRUCTION.findall(part) for name, part in named if name}


def launches_in(function, *arguments):
    entry = computations(function, *arguments)["ENTRY"]
    return [name for name, operation, _ in entry if operation not in _LAUNCHES_NOTHING]


def assert_two_launches(function, *arguments):
    launches = launches_in(function, *arguments)
    assert len(launches) <= 2 and launches[-1].startswith("jax_attn_sm80_forward"), launches


def array_of(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


DECODING = {
    "plain": lambda filled, sinks: {},
    "lengths": lambda filled, sinks: {
        "key_value_seq_lengths": filled,
        "is_causal": True,
        "causal_alignment": "bottom_right",
    },
    "everything": lambda filled, sinks: {
        "key_value_seq_lengths": filled[0] + 1,
        "query_offset": filled[0],
        "local_window_size": (4000, 0),
        "logits_soft_cap": 30.0,
        "alibi_slopes": jax_attn.alibi_slopes(8),
        "sinks": sinks,
    },
}


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("options", DECODING.values(), ids=DECODING)
def test_a_decoding_step_is_two_launches(options, queries):
    query, key = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(2, queries, 8, 64), (2, 8192, 2, 64)])
    assert "keys split" in jax_attn.explain(query, key, key).details[0]

    def step(query, key, value, *more):
        return jax_attn.dot_product_attention(query, key, value, **options(*more))

    assert_two_launches(step, query, key, key, array_of("int32", 2), array_of("float32", 8))


SEGMENTS = {"query_segment_ids": array_of("int32", 2, 4), "key_value_segment_ids": array_of("int32", 2, 8000)}
POSITIONS = {"query_positions": array_of("int32", 2, 4), "key_value_positions": array_of("int32", 2, 8000)}
MASK = {"mask": array_of("bool", 2, 8, 4, 8000)}
MASKS_THAT_ARE_ARRAYS = {
    "segments": SEGMENTS,
    "shared positions": {name: x.update(shape=x.shape[1:]) for name, x in POSITIONS.items()},
    "key mask": {"mask": array_of("bool", 2, 1, 1, 8000)},
    "all": SEGMENTS | POSITIONS | MASK | {"key_value_seq_lengths": array_of("int32", 2)},
    "positions": POSITIONS,
    "mask": MASK,
    "segments and positions": SEGMENTS | POSITIONS,
    "segments and mask": SEGMENTS | MASK,
    "positions and mask": POSITIONS | MASK,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (at >= 4)) for at, name in enumerate(MASKS_THAT_ARE_ARRAYS)]
)
def test_masks_that_are_arrays_add_no_launch_to_a_decoding_step(name):
    def step(query, key, value, masks):
        return jax_attn.dot_product_attention(query, key, value, local_window_size=(4000, 0), **masks)

    key = array_of("bfloat16", 2, 8000, 2, 64)
    assert_two_launches(step, array_of("bfloat16", 2, 4, 8, 64), key, key, MASKS_THAT_ARE_ARRAYS[name])


def test_attending_to_a_rolling_cache_takes_two_launches_and_the_check_that_every_cache_has():
    """That check turns the output into NaN for an example that the cache cannot serve."""
    spec = jax_attn.CacheSpec("rolling", jnp.bfloat16, slots=4096)
    cache = jax.eval_shape(lambda: jax_attn.KVCache.create((2, 4096, 2, 64), spec=spec))
    launches = launches_in(
        lambda cache, query: cache.attend(query, local_window_size=(4000, 0)), cache, array_of("bfloat16", 2, 1, 8, 64)
    )
    assert len(launches) == 3 and launches[1].startswith("jax_attn_sm80_forward"), launches


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"is_causal": True, "zigzag": True, "chunk_size": 1024, "packed": True},
        pytest.param({}, marks=pytest.mark.sweep),
        pytest.param({"local_window_size": 1000}, marks=pytest.mark.sweep),
    ],
    ids=["causal", "zigzag and packed", "full", "window"],
)
def test_a_kernel_hides_every_transfer_of_a_ring_and_the_host_waits_for_nothing(gpus, options):
    if len(gpus) < 4:
        pytest.skip("needs 4 GPUs")
    options = dict(options)
    is_packed, mesh, tokens = options.pop("packed", False), jax.sharding.Mesh(gpus[:4], "x"), P(None, "x")

    @jax.shard_map(mesh=mesh, in_specs=tokens, out_specs=tokens)
    def ring(ids, *arrays):
        return jax_attn.ring_attention(*arrays, axis_name="x", query_segment_ids=ids if is_packed else None, **options)

    x = jax.ShapeDtypeStruct((1, 4 * 4096, 8, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, tokens))
    program = computations(
        lambda arrays, ids: backward(arrays, functools.partial(ring, ids)),
        dict.fromkeys(("query", "key", "value", "d_output"), x),
        x.update(shape=x.shape[:2], dtype=jnp.int32),
    )

    def runs_a_kernel(name, operation, text):
        called = re.findall(r"(?:body|calls)=(%[\w.-]+)", text)  # XLA may fuse a kernel with the slices that it reads.
        return "jax_attn_cuda_launch" in text or any(runs_a_kernel(*each) for name in called for each in program[name])

    transfers = 0
    for instructions in program.values():
        for at, (name, operation, text) in enumerate(instructions):
            assert operation not in ("conditional", "collective-permute"), name
            assert operation != "while" or "known_trip_count" in text, name
            if operation == "collective-permute-start":
                end = next(end for end, each in enumerate(instructions) if each[2].startswith(f"%{name})"))
                assert any(runs_a_kernel(*each) for each in instructions[at:end]), name
                transfers += 1
    assert transfers >= 4


@pytest.mark.sweep
@pytest.mark.skipif(not start.driver, reason="watches the stand-in's driver")
def test_a_running_ring_reads_nothing_back_from_the_device(gpus, monkeypatch):
    """With several chunks, XLA fuses the kernels with their slices, and updates nested graphs at each step."""
    if len(gpus) < 4:
        pytest.skip("needs 4 GPUs")
    ring = functools.partial(jax_attn.ring_attention, axis_name="x", is_causal=True, zigzag=True, chunk_size=128)
    function = functools.partial(backward, attention=jax.shard_map(ring, in_specs=P(None, "x"), out_specs=P(None, "x")))
    inputs = make_inputs(1, 2048, heads=1, dtype=jnp.bfloat16)
    with jax.set_mesh(jax.sharding.Mesh(gpus[:4], "x")):
        arrays = {name: np.asarray(jax_attn.to_zigzag(x, 4, axis=1)) for name, x in inputs.items()}
        arrays = jax.device_put(arrays, P(None, "x"))
        compiled = jax.jit(function).lower(arrays).compile()

    reads, copy = [], start.driver.cuMemcpyDtoHAsync

    def watched(target, source, size, stream):
        reads.append(size)
        copy(target, source, size, stream)

    monkeypatch.setattr(start.driver, "cuMemcpyDtoHAsync", watched)
    results = jax.block_until_ready(compiled(arrays))
    assert not reads
    got = {name: jax_attn.from_zigzag(x, 4, axis=1) for name, x in jax.device_get(results).items()}
    assert reads
    assert_matches_reference(HARDWARE[0], jax.device_get(got), inputs | {"is_causal": True})
