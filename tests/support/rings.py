"""`ring_attention` on whole arrays in their natural order, with the signature of `dot_product_attention`."""

import functools
import math

import numpy as np
from jax.extend.core import jaxprs_in_params

import jax_attn
from jax_attn._api.attention import with_defaults
from jax_attn._parallel.context import attention as context_parallel
from support import harness
from support.layouts import PER_POSITION
from support.meshes import EXPLICIT, assert_same, make_mesh, mapped, run_sharded

RING = {"t": "ring", "s": "ring"}


def split_over(method, axes):
    """What a layer with `context_parallel=method` calls, with every option of `dot_product_attention`."""
    context = context_parallel.context_of(method, axes)
    return harness.taking_learned(
        lambda *x, **options: context_parallel.split_attention(context, with_defaults(*x, **options))
    )


def run_ring(inputs, mesh=None, split=RING, *, manual=None, zigzag=False, chunk_size=None, **how):
    """The results, batch-major and in natural order, and the program. The ring's axes are `split["t"]`."""
    mesh = mesh or make_mesh(EXPLICIT, ring=4)
    shards = math.prod(mesh.shape[axis] for axis in np.atleast_1d(split["t"]))

    def reordered(reorder, arrays):
        return {
            name: reorder(x, shards, axis=1) if zigzag and name.split()[-1] in PER_POSITION else x
            for name, x in arrays.items()
        }

    ring = functools.partial(jax_attn.ring_attention, axis_name=split["t"], zigzag=zigzag, chunk_size=chunk_size)
    function = mapped(harness.taking_learned(ring), mesh, manual or mesh.axis_names, split)
    inputs = reordered(jax_attn.to_zigzag, harness.poison_beyond_lengths(inputs))
    got, program = run_sharded(inputs, mesh, split, function=function, **how)
    return reordered(jax_attn.from_zigzag, got), program


def check_ring(inputs, *arguments, **how):
    """Holds the results to one device's, with NaN beyond the lengths, and returns the program."""
    got, program = run_ring(inputs, *arguments, **how)
    # Each of these is a sum over all scores, which cancels, so that its own size says nothing of its error.
    sums = {name: got.pop(name) for name in ("d_scale", "d_alibi_slopes") if name in got}
    assert_same(got, harness.run(inputs))
    if sums:
        harness.assert_matches_reference(harness.Backend("cpu"), sums, inputs)
    return program


def equations(jaxpr, primitive):
    """Every use of `primitive`, at any depth."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, primitive)
