"""A user's program, for the tests that need several processes. It prints what happened to it, as JSON."""

import argparse
import contextlib
import json
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--fault", help="a name in faults.py")
parser.add_argument("--mesh", action="store_true", help="on an Auto mesh of two GPUs")
parser.add_argument("--hang-seconds", type=float)
parser.add_argument("--without-nvrtc", action="store_true")
parser.add_argument("--check-fails", action="store_true")
parser.add_argument("--tune", action="store_true")
parser.add_argument("--job", nargs=2, metavar=("ADDRESS", "RANK"), help="as one of two processes")
flags = parser.parse_args()
if flags.job:
    address, rank = flags.job
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

import jax_attn  # noqa: E402
from jax_attn._backends.cuda import nvrtc, verdicts  # noqa: E402
from jax_attn._backends.cuda.family import Family  # noqa: E402
from jax_attn._backends.cudnn import jax_primitives  # noqa: E402
from jax_attn._core.sharding import jax_internals  # noqa: E402
from jax_attn._core.verification import check  # noqa: E402
from support import reference  # noqa: E402
from support.cuda import faults  # noqa: E402
from support.stand_in_driver import start  # noqa: E402

verdicts.HANG_SECONDS = flags.hang_seconds or verdicts.HANG_SECONDS
if flags.check_fails:
    check.sample_specs = lambda use: 1 / 0
if flags.tune:  # Only the default tiles of each family.
    Family.candidates = lambda *given, candidates=Family.candidates: candidates(*given)[:1]
    jax_primitives.version = lambda: None  # The stand-in has no cuDNN to run.
if flags.without_nvrtc:
    nvrtc.unavailable = lambda *_: "NVRTC could not be loaded."
x = np.random.default_rng(0).standard_normal((2, 130, 1, 16), np.float32).astype(jnp.bfloat16)
found = {}


def attention(x):
    return jax_attn.dot_product_attention(x, x, x)


def run():
    mesh = jax.sharding.Mesh(jax.local_devices()[: 1 + flags.mesh], "x")
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    if flags.tune:
        jax_attn.tune(attention, placed)
    output = jax.jit(attention)(placed)
    error = abs(np.asarray(output, float) - reference.attention(x, x, x, d_output=x).values["output"]).max()
    found["is_right"] = bool(error < 0.05)


planted = faults.planted(getattr(faults, flags.fault)) if flags.fault else contextlib.nullcontext()
with planted, warnings.catch_warnings(record=True) as caught:
    try:
        run()
    except RuntimeError as error:
        found["error"] = str(error)
found["warnings"] = [str(each.message) for each in caught if "jax_attn" in str(each.message)]
found["launches"] = [each.name.split("_")[2] for each in start.driver.launched if each.name.startswith("jax_attn")]
print(json.dumps(found), flush=True)
if flags.job:
    jax_internals.key_value_store().wait_at_barrier("done", 300_000)
    jax.distributed.shutdown()
os._exit(0)  # The stand-in's hang has no time limit, and JAX would wait for it.
