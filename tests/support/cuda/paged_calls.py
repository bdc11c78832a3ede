"""Large ragged calls of `paged_attention`, which are traced and never run."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._backends.cuda.gpus import capability_of
from jax_attn._backends.cuda.plan import find_launches
from jax_attn._core.device_pass import runner_for
from jax_attn._kv_cache import paged
from jax_attn._problem.passes import FORWARD
from jax_attn._problem.problem import Problem, Target

LATENT = {"dim": 576, "value_dim": 512, "key_heads": 1, "latent": True}


def paged_arguments(
    *,
    sequences=64,
    rows=None,
    heads=32,
    key_heads=8,
    dim=128,
    value_dim=None,
    latent=False,
    stored=jnp.bfloat16,
    page_size=16,
    layers=None,
    **options,
):
    """Sequences of up to 32,768 tokens, with `rows` queries in all. By default each decodes one token."""
    pages = jax.ShapeDtypeStruct((*[layers] * bool(layers), 4096, page_size, key_heads, dim), stored)
    arguments = {
        "query": jax.ShapeDtypeStruct((rows or sequences, heads, dim), jnp.bfloat16),
        "key_pages": pages,
        "value_pages": None if latent else pages,
        "value_head_dim": value_dim,
        "page_table": jax.ShapeDtypeStruct((sequences, 32768 // page_size), np.int32),
        "query_starts": jax.ShapeDtypeStruct((sequences + 1,), np.int32),
        "key_value_seq_lengths": jax.ShapeDtypeStruct((sequences,), np.int32),
        "layer": jax.ShapeDtypeStruct((), np.int32) if layers else None,
    }
    if np.dtype(stored).itemsize == 1:
        scales = jax.ShapeDtypeStruct(pages.shape[:-1], np.float32)
        arguments |= dict.fromkeys(("key_scales", "value_scales")[: 2 - latent], scales)
    return arguments | options


def _traced(arch, use, call):
    """The jaxpr of `use(config, arrays, target)`."""
    arguments = paged_arguments(**call)

    def prepare_and_use(given):
        config, arrays, _ = paged.prepare(paged.bind_arguments(**arguments | given))[0]
        return use(config, arrays, Target("cuda", capability_of(arch)))

    return jax.make_jaxpr(prepare_and_use)(
        {name: x for name, x in arguments.items() if isinstance(x, jax.ShapeDtypeStruct)}
    )


def paged_launch(arch, **call):
    (launch,) = find_launches(
        _traced(arch, lambda config, arrays, target: runner_for(target)(config, FORWARD, arrays), call)
    )
    return launch


def paged_problem(arch, **call):
    problems = []
    _traced(arch, lambda config, arrays, target: problems.append(Problem.create(config, target, arrays)), call)
    return problems[0]
