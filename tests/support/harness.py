"""Runs the public function and its gradient on one backend, and holds the results to the reference."""

import contextlib
import functools
import runpy
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends.cuda import nvrtc
from jax_attn._problem import dropout
from jax_attn._tools.cli.calls import OPTIONS
from support import accuracy, reference
from support.layouts import BATCH_MAJOR, PER_POSITION
from support.stand_in_driver import simulated_launches

DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks", "scale", "alibi_slopes", "learned")
RESULTS = ("output", "log_sum_exp", "max_logit")
# Positions take the place of the offset, and segment ids rule out batch invariance.
ALL_AT_ONCE = tuple(name for name in OPTIONS if name not in ("offset", "no-precise-gradients", "batch-invariant"))
recipes = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/variants.py")))


@dataclass(frozen=True)
class Backend:
    implementation: str
    platform: str = "cpu"  # Where the arrays live.
    arch: str | None = None  # Set for CUDA kernels that run in the simulator.
    is_highest: bool = False  # Whether calls run at the highest matmul precision.

    def __str__(self):
        if self.arch:
            return f"{self.implementation}-simulated"
        return f"{self.implementation}-hardware" if self.platform == "cuda" else self.implementation

    @property
    def is_cuda(self):
        return self.implementation.startswith("cuda")

    @property
    def has_tf32(self):
        """Whether it multiplies float32 in TF32, as the CUDA kernels do, and XLA on a GPU."""
        return (self.is_cuda or self.platform == "cuda") and not self.is_highest

    @property
    def dtypes(self):
        if self.is_highest:
            return (jnp.float32,)
        return (jnp.bfloat16, jnp.float16) + (jnp.float32,) * (self.implementation != "cuda_sm90")

    @contextlib.contextmanager
    def active(self, seed=0, edit=None):
        """Makes this the default. Yields the simulator's launches; see `simulated_launches.simulate`.

        At the highest precision the simulator truncates sums as tensor cores do, since there it shows in the results.
        """
        if self.arch and (reason := nvrtc.unavailable()) and sys.platform != "linux":
            pytest.skip(reason)
        nothing = contextlib.nullcontext()
        with (
            jax.default_device(jax.devices(self.platform)[0]),
            jax_attn.use_implementation(self.implementation, arch=self.arch),
            jax.default_matmul_precision("highest") if self.is_highest else nothing,
            simulated_launches.simulate(seed, edit, self.is_highest) if self.arch else nothing as launches,
        ):
            yield launches


def hardware_backends():
    if jax.default_backend() != "gpu":
        return []
    families = ["cuda_sm80"] + ["cuda_sm90"] * (jax.devices()[0].compute_capability == "9.0")
    return [Backend(family, "cuda") for family in families]


XLA, BLOCKWISE = Backend("xla"), Backend("blockwise")
SM80 = Backend("cuda_sm80", arch="sm_80")
SM90 = Backend("cuda_sm90", arch="sm_90")
SPLIT_TF32 = Backend("cuda_sm80", arch="sm_80", is_highest=True)
HARDWARE = hardware_backends()
BACKENDS = [XLA, BLOCKWISE, Backend("cpu"), SM80, SM90, *HARDWARE]


def on_backends(*implementations):
    """Marks a conformance test as one for these alone."""
    chosen = [each for each in BACKENDS if each.implementation in implementations]
    return pytest.mark.parametrize("backend", chosen, ids=str, indirect=True)


on_the_kernels = on_backends("cpu", "cuda_sm80", "cuda_sm90")


def make_inputs(batch=1, queries=16, keys=None, heads=2, key_heads=None, dim=64, value_dim=None, *, dtype, seed=0):
    """Random batch-major query, key, value and output cotangent."""
    keys = queries if keys is None else keys
    key_heads, value_dim = key_heads or heads, value_dim or dim
    shapes = {
        "query": (batch, queries, heads, dim),
        "key": (batch, keys, key_heads, dim),
        "value": (batch, keys, key_heads, value_dim),
        "d_output": (batch, queries, heads, value_dim),
    }
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32).astype(dtype) for name, shape in shapes.items()}


def poison_beyond_lengths(inputs):
    """A copy with NaN wherever the lengths say that nothing may be read, and in the keys that no query chose."""
    batch, queries = inputs["query"].shape[:2]
    keys = inputs["key"].shape[1]
    *_, q_length, kv_length = reference.visibility(batch, queries, keys, inputs)
    spare_rows, spare_keys = np.arange(queries) >= q_length[:, None], np.arange(keys) >= kv_length[:, None]
    inputs = dict(inputs)
    if "indices" in inputs:
        chosen = reference.times_chosen(batch, queries, inputs["key"].shape[2], keys, inputs).any(axis=2)
        spare_keys = spare_keys[..., None] | ~chosen.swapaxes(1, 2)
    for name, spare in (("query", spare_rows), ("d_output", spare_rows), ("key", spare_keys), ("value", spare_keys)):
        if inputs[name] is None:  # Latent values.
            continue
        inputs[name] = inputs[name].copy()
        inputs[name][spare if len(inputs[name]) == batch else spare.all(axis=0, keepdims=True)] = np.nan
    if (bias := inputs.get("bias")) is not None and bias.ndim == 4 and bias.shape[0] == batch:
        spare = spare_rows[:, None, :, None] & (bias.shape[2] == queries)
        spare = spare[:, :, : bias.shape[2]] | (spare_keys[:, None, None, : bias.shape[3]] & (bias.shape[3] == keys))
        inputs["bias"] = np.where(spare, np.nan, bias).astype(bias.dtype)
    return inputs


def taking_learned(function):
    """`function` with one more argument, `learned`: an array, which its `score_mod` takes first."""

    def call(*positional, learned=None, **options):
        if learned is not None:
            options["score_mod"] = functools.partial(options["score_mod"], jnp.asarray(learned))
        return function(*positional, **options)

    return call


@taking_learned
def attention(*positional, **options):
    function = jax_attn.sparse_attention if "indices" in options else jax_attn.dot_product_attention
    return function(*positional, **options)


def results_of(options):
    """The names of what a call with `return_residual` returns."""
    if options.get("return_weights"):
        return (*RESULTS[:2], "entry_weights")
    return RESULTS[: 2 + bool(options.get("return_max_logit"))]


def run(inputs, *, layout=BATCH_MAJOR, function=attention):
    """Every result and every gradient, under `jit`. Inputs and results are batch-major in any `layout`.

    Arrays among the options are traced.
    """
    inputs = {
        name: layout.convert(name, np.asarray(x)) if name in PER_POSITION and x is not None else x
        for name, x in inputs.items()
    }
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray | jax.Array)}
    static = {name: x for name, x in inputs.items() if name not in arrays}

    # On a GPU, XLA's autotuner may choose another order for the sums around the kernels each time that it compiles.
    is_autotuned = not (HARDWARE and static.get("reproducible"))

    @functools.partial(jax.jit, compiler_options={} if is_autotuned else {"xla_gpu_autotune_level": 0})
    def both_passes(arrays):
        d_output, d_log_sum_exp = arrays.pop("d_output"), arrays.pop("d_log_sum_exp", None)
        varied = {name: arrays.pop(name) for name in DIFFERENTIABLE if name in arrays}

        def attend(varied):
            found = function(**varied, **arrays, **static, **layout.keywords, return_residual=True)
            names = results_of(static) if static.get("return_weights") else RESULTS
            return (found[0] if d_log_sum_exp is None else found[:2]), dict(zip(names, found, strict=False))

        _, pull_back, results = jax.vjp(attend, varied, has_aux=True)
        (gradients,) = pull_back(d_output if d_log_sum_exp is None else (d_output, d_log_sum_exp))
        assert all(gradients[name].dtype == x.dtype for name, x in varied.items())
        return results | {f"d_{name}": x for name, x in gradients.items()}

    return {name: layout.convert(name, np.asarray(x)) for name, x in both_passes(arrays).items()}


def details(inputs):
    """What `explain` says of how they would run."""
    arguments = {name: x for name, x in inputs.items() if name != "d_output"}
    return "\n".join(taking_learned(jax_attn.explain)(**arguments).details)


def dropout_pattern(inputs):
    """The [B,N,T,S] pattern that the library defines for a key. Its statistics have tests of their own."""
    batch, queries, heads, _ = inputs["query"].shape
    lengths = (queries, inputs["key"].shape[1])
    broadcast = inputs.get("broadcast_dropout", False)
    query_noise, key_noise = dropout.draw_noise(inputs["dropout_rng"], (batch, heads), lengths, broadcast)
    keep = dropout.Dropout(inputs["dropout_rate"]).keep(query_noise[..., None], key_noise[..., None, :])
    return np.broadcast_to(keep, (batch, heads, *lengths))


def assert_matches_reference(backend, got, inputs):
    dtype = inputs["query"].dtype
    if inputs.get("dropout_rate") and "keep" not in inputs:
        inputs = inputs | {"keep": dropout_pattern(inputs)}
    tf32 = dtype == jnp.float32 and backend.has_tf32
    is_tanh_approximate = backend.is_cuda and (tf32 or dtype != jnp.float32)  # As ptx/math.cuh's `fast_tanh`.
    tanh_bits = None if not is_tanh_approximate else 11 if dtype == jnp.bfloat16 else 17
    accuracy.assert_accurate(got, inputs, dtype, tf32=tf32, tanh_bits=tanh_bits)


def check(backend, inputs, **how):
    """Runs `inputs` on the active `backend` with NaN beyond the lengths, and holds every result to the reference."""
    got = run(poison_beyond_lengths(inputs), **how)
    assert got["output"].dtype == inputs["query"].dtype
    assert_matches_reference(backend, got, inputs)
    return got


def check_equal_huge_scores(sign=1, **options):
    """However large they are, equal scores weigh all values alike."""
    inputs = make_inputs(queries=4, dtype=jnp.bfloat16)
    inputs["query"][:], inputs["key"][:] = 1e5, sign * 1e5
    got = run(inputs | options)
    for name, source in (("output", "value"), ("d_value", "d_output")):
        mean = inputs[source].astype(float).mean(axis=1, keepdims=True)
        np.testing.assert_allclose(got[name].astype(float), np.repeat(mean, 4, axis=1), rtol=2**-8, atol=1e-6)
    assert all(np.isfinite(x).all() for x in got.values())
