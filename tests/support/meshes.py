"""Runs the public function and its gradient on a mesh, and reads the compiled program."""

import functools
import re
from collections import Counter
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from support import harness
from support.layouts import BATCH_MAJOR, HEADS_FIRST, TIME_MAJOR, layout_of

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = {"auto": AUTO, "explicit": EXPLICIT}
sweep = pytest.mark.sweep
on_both_kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
in_each_layout = pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((AUTO, BATCH_MAJOR), (EXPLICIT, TIME_MAJOR), (AUTO, HEADS_FIRST), (EXPLICIT, HEADS_FIRST)),
        pytest.param(AUTO, TIME_MAJOR, marks=sweep),
        pytest.param(EXPLICIT, BATCH_MAJOR, marks=sweep),
    ],
    ids=str,
)

COLLECTIVES = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|collective-broadcast"

# The axes of each argument and result, batch-major.
AXES = {
    "query": "btn",
    "key": "bsk",
    "value": "bsk",
    "output": "btn",
    "log_sum_exp": "btn",
    "indices": "btk",
    "entry_weights": "btk",
    "bias": "bnts",
    "mask": "bnts",
    "query_seq_lengths": "b",
    "key_value_seq_lengths": "b",
    "query_offset": "b",
    "max_logit": "bn",
    "query_positions": "bt",
    "key_value_positions": "bs",
    "query_segment_ids": "bt",
    "key_value_segment_ids": "bs",
    "alibi_slopes": "n",
    "sinks": "n",
}


def make_mesh(kinds, **sizes):
    kinds = kinds if isinstance(kinds, tuple) else (kinds,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=kinds)


def plain(batch=4, queries=16, keys=None, heads=4, key_heads=None, **options):
    return harness.make_inputs(batch, queries, keys, heads, key_heads, dim=8, dtype=np.float32) | options


def every_option(batch=4, queries=16, keys=24, heads=4, key_heads=None, *, without=()):
    rng = np.random.default_rng(1)
    inputs = harness.make_inputs(batch, queries, keys, heads, key_heads, dim=8, value_dim=12, dtype=np.float32) | {
        "bias": rng.standard_normal((batch, heads, queries, keys), np.float32),
        "mask": rng.random((batch, 1, queries, keys)) < 0.9,
        "scale": np.array(0.3, np.float32),
        "local_window_size": (keys // 2, 3),
        "causal_alignment": "bottom_right",
        "query_seq_lengths": rng.integers(queries // 2, queries + 1, batch, np.int32),
        "key_value_seq_lengths": rng.integers(keys // 2, keys + 1, batch, np.int32),
        "query_offset": rng.integers(-2, 3, batch, np.int32),
        "query_segment_ids": np.sort(rng.integers(2, size=(batch, queries), dtype=np.int32)),
        "key_value_segment_ids": np.sort(rng.integers(2, size=(batch, keys), dtype=np.int32)),
        "alibi_slopes": rng.random(heads, np.float32) / 4,
        "logits_soft_cap": 4.0,
        "sinks": rng.standard_normal(heads, np.float32),
        "dropout_rate": 0.25,
        "dropout_rng": jax.random.key(3),
        "d_log_sum_exp": rng.standard_normal((batch, queries, heads), np.float32),
    }
    return {name: x for name, x in inputs.items() if name not in without}


def every_option_by_positions(batch=4, queries=16, keys=24, heads=4, key_heads=None, *, without=()):
    """With arrays in place of the alignment, the offset and the window, shared keys, and the largest scores."""
    rng = np.random.default_rng(2)
    inputs = every_option(batch, queries, keys, heads, key_heads, without=("causal_alignment", "query_offset")) | {
        "query_positions": rng.integers(keys, size=(batch, queries), dtype=np.int32),
        "key_value_positions": np.stack([np.roll(np.arange(keys, dtype=np.int32), 5 * n) for n in range(batch)]),
        "local_window_size": np.array([keys // 2, 3], np.int32),
        "return_max_logit": True,
    }
    inputs |= {name: inputs[name][:1] for name in ("key", "value")}
    return {name: x for name, x in inputs.items() if name not in without}


def spec_of(name, shape, split, layout=BATCH_MAJOR):
    """`split` maps letters to mesh axes. Axes of size 1 stay whole, as do the keys of a bias split by queries."""
    letters = AXES.get(name.removeprefix("d_"), "")
    letters = "".join(layout.reorder(name, letters))
    if "t" in letters and "t" in split:
        letters = letters.replace("s", "-")
    letters = letters[max(0, len(letters) - len(shape)) :]
    return jax.P(*(split.get(letter) if size > 1 else None for letter, size in zip(letters, shape, strict=False)))


def both_passes(function, static, arrays):
    """The output, the log-sum-exp and every gradient."""
    arrays = dict(arrays)
    d_output, d_log_sum_exp = arrays.pop("d_output"), arrays.pop("d_log_sum_exp", None)
    varied = {name: arrays.pop(name) for name in harness.DIFFERENTIABLE if name in arrays}
    results, pull_back = jax.vjp(lambda varied: function(**varied, **arrays, **static, return_residual=True), varied)
    zeros = tuple(map(jax.numpy.zeros_like, results))
    (gradients,) = pull_back((d_output, zeros[1] if d_log_sum_exp is None else d_log_sum_exp, *zeros[2:]))
    named = dict(zip(harness.results_of(static), results, strict=False))
    return named | {f"d_{name}": x for name, x in gradients.items()}


def mapped(function, mesh, manual, split):
    """`function` inside a `shard_map` over the axes `manual`."""
    split = {letter: axis for letter, axis in split.items() if set(np.atleast_1d(axis)) <= set(manual)}

    def call(**arguments):
        arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array)}
        layout = layout_of(arguments)
        spec = functools.partial(spec_of, split=split, layout=layout)
        rows = spec("output", arrays["query"].shape)
        heads = layout.reorder("query", arrays["query"].shape)[::2]
        return jax.shard_map(
            lambda arrays: function(**arguments | arrays),
            mesh=mesh,
            in_specs=({name: spec(name, x.shape) for name, x in arrays.items()},),
            out_specs=(rows, rows, spec("max_logit", heads))[: 2 + arguments.get("return_max_logit", False)],
            axis_names=set(manual),
        )(arrays)

    return call


@dataclass
class Program:
    text: str

    @property
    def collectives(self):
        """For each kind of collective, the shapes that it returns. XLA may combine several into one."""
        found = {}
        for results, kind in re.findall(rf"= (.*?) ({COLLECTIVES})(?:-start)?\(", self.text):
            found.setdefault(kind, Counter()).update(_shapes(results))
        return {kind: sorted(shapes.elements()) for kind, shapes in found.items()}

    @property
    def hops(self):
        """The devices to which the first one sends with `ppermute`."""
        return set(map(int, re.findall(r"source_target_pairs=.*?\{0,(\d+)\}", self.text)))

    def assert_devices_keep_in_step(self):
        """No collective is in a branch, or in a loop whose length is found at run time, where devices may differ."""
        communicates = set()
        for name, body in re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{$(.*?)^\}", self.text, re.MULTILINE | re.DOTALL):
            for line in body.splitlines():  # A computation is printed before those that call it.
                calls_one = not communicates.isdisjoint(re.findall(r"%[\w.-]+", line))
                if calls_one or re.search(rf" ({COLLECTIVES})(-start)?\(", line):
                    communicates.add(name)
                if calls_one and re.search(r" (while|conditional)\(", line):
                    assert "known_trip_count" in line, f"a collective may be skipped by {line.split()[0]}"

    def assert_kernels_get(self, query_shape, key_shape):
        calls = re.findall(
            r'custom_call_target="jax_attn\w*", operand_layout_constraints=(.*?)names = "(.*?)"', self.text
        )
        given = [dict(zip(names.split(), _shapes(operands), strict=False)) for operands, names in calls]
        assert {(shapes["query"], shapes["key"]) for shapes in given} == {(query_shape, key_shape)}


def _shapes(text):
    return [tuple(map(int, filter(None, dims.split(",")))) for dims in re.findall(r"\w\[([\d,]*)\]", text)]


def run_sharded(inputs, mesh, split, *, layout=BATCH_MAJOR, function=harness.attention, step=None, spec=spec_of):
    """The results, batch-major, and the program. Each gradient is asked for in its argument's sharding.

    A `step` takes the place of `both_passes`. The last word of each of its results' names says what that is like.
    `spec` says how each argument arrives.
    """

    def sharding(name, x):
        return NamedSharding(mesh, spec(name, x.shape, split, layout))

    arrays = {name: layout.convert(name, x) for name, x in inputs.items() if isinstance(x, np.ndarray | jax.Array)}
    static = {name: x for name, x in inputs.items() if name not in arrays} | layout.keywords
    arrays = {name: jax.device_put(x, sharding(name, x)) for name, x in arrays.items()}
    wanted = {f"d_{name}": arrays[name].sharding for name in harness.DIFFERENTIABLE if name in arrays}
    with jax.set_mesh(mesh):
        free = dict.fromkeys(harness.results_of(inputs))
        compiled = (
            jax.jit(
                functools.partial(step or both_passes, function, static), out_shardings=None if step else wanted | free
            )
            .lower(arrays)
            .compile()
        )
        program = Program(compiled.as_text())
        program.assert_devices_keep_in_step()  # Before it runs, since a deadlock would abort the process.
        results = compiled(arrays)
    return {name: layout.convert(name, np.asarray(x)) for name, x in results.items()}, program


def assert_same(got, expected):
    """Equal but for the order of float32 sums."""
    for name, x in got.items():
        largest = np.abs(expected[name]).max(initial=1, where=np.isfinite(expected[name]))
        np.testing.assert_allclose(x, expected[name], rtol=0, atol=4e-6 * largest, equal_nan=False, err_msg=name)


def check_sharded(inputs, mesh, split, **how):
    """Holds the results to one device's, with NaN beyond the lengths, and returns the program."""
    inputs = harness.poison_beyond_lengths(inputs)
    got, program = run_sharded(inputs, mesh, split, **how)
    assert_same(got, harness.run(inputs))
    return program


def placed(mesh, spec, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, spec))


def gradients(function):
    return jax.grad(lambda *arrays: jax.numpy.sin(function(*arrays)).sum(), (0, 1, 2))


def assert_trees_same(got, expected):
    assert_same(*({str(i): np.asarray(x) for i, x in enumerate(jax.tree.leaves(tree))} for tree in (got, expected)))
