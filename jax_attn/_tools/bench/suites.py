"""The cases of each suite, for a CPU and for an accelerator, in a quick and a full size."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from jax_attn._problem import Layout
from jax_attn._tools.bench.case import Case, Mask, Task

T = TypeVar("T")


class Group(NamedTuple):
    """Cases whose samples are interleaved. The first is the baseline of the others."""

    cases: list[Case]
    with_peers: bool = True
    timed: bool = True  # Otherwise the cases are only compiled, to measure their memory.


@dataclass(frozen=True)
class Setup:
    """The machine and the flags that decide the cases. An empty tuple leaves the choice to each suite."""

    on_cpu: bool
    full: bool
    cores: int
    devices: int
    dtypes: tuple[str, ...] = ()
    lengths: tuple[int, ...] = ()
    head_dims: tuple[int, ...] = ()

    def pick(self, *, cpu: tuple[T, T], gpu: tuple[T, T]) -> T:
        """Chooses from two (quick, full) pairs."""
        return (cpu if self.on_cpu else gpu)[self.full]

    @property
    def tasks(self) -> tuple[Task, ...]:
        return ("forward", "forward+backward") if self.full else ("forward+backward",)

    @property
    def usual_dim(self) -> int:
        return 64 if self.on_cpu else 128

    def case(self, task: Task, dtype: str, length: int, dim: int, batch: int = 1, causal: bool = False) -> Case:
        """Self-attention with enough heads for every core, or with 16,384 tokens of width 2,048 for a GPU."""
        width = self.pick(cpu=(256, 512), gpu=(2048, 2048))
        batch = max(batch, self.cores * 128 // width if self.on_cpu else 16384 // length)
        heads = max(1, width // dim)
        return Case(task, dtype, batch, length, length, heads, heads, dim, dim, causal=causal)


def _grid(task: Task, setup: Setup, dtype: str) -> Iterator[Group]:
    lengths = setup.pick(cpu=([512, 2048], [512, 2048, 4096]), gpu=([1024, 8192], [1024, 2048, 4096, 8192, 16384]))
    dims = setup.pick(cpu=([64], [64, 128]), gpu=([128], [64, 128, 256]))
    for dim, causal, length in itertools.product(setup.head_dims or dims, (False, True), setup.lengths or lengths):
        yield Group([setup.case(task, dtype, length, dim, causal=causal)])


def _decoding_step(dtype: str, batch: int, keys: int) -> Case:
    return Case("forward", dtype, batch, 1, keys, heads=32, key_heads=8, head_dim=128, value_head_dim=128)


def _decode(setup: Setup, dtype: str) -> Iterator[Group]:
    step = _decoding_step(dtype, 1 if setup.on_cpu else 16, 8192)
    yield Group([step, replace(step, mask="part-filled")] if setup.full else [step])
    for batch, keys in setup.pick(cpu=([], [(8, 1024)]), gpu=([], [(1, 131072), (128, 1024)])):
        yield Group([_decoding_step(dtype, batch, keys)])


def _serving(setup: Setup, dtype: str) -> Iterator[Group]:
    """Decoding from a paged, quantised, latent (MLA) or stacked KV cache."""
    step = _decoding_step(dtype, *setup.pick(cpu=((2, 8192), (8, 32768)), gpu=((16, 8192), (32, 32768))))
    paged = [replace(step, page_size=size) for size in (16, 256)]
    quantised = [replace(paged[0], cache_dtype=name) for name in ("int8", "float8_e4m3fn") if dtype != "float32"]
    yield Group([step, *paged, *quantised, replace(paged[0], mask="uneven")], with_peers=False)
    if dtype in _dtypes(setup):
        latent = replace(paged[0], keys=step.keys // 4, heads=16, key_heads=1, head_dim=576, value_head_dim=512)
        yield Group([replace(latent, latent=True)], with_peers=False)
        for capacity in (1024, step.keys):
            unrolled = replace(step, batch=1, keys=capacity, key_heads=4, mask="part-filled", layers=8)
            yield Group([unrolled, replace(unrolled, scanned=True)], with_peers=False)


def _masks(setup: Setup, dtype: str) -> Iterator[Group]:
    masks: tuple[Mask | None, ...] = (None, "padding", "window", "packed", "packed-dense")
    for length in setup.pick(cpu=([1024], [1024, 8192]), gpu=([4096], [8192])):
        causal = setup.case("forward+backward", dtype, length, setup.usual_dim, batch=2, causal=True)
        # On a CPU the peers would take minutes over the longest length.
        yield Group([replace(causal, mask=mask) for mask in masks], with_peers=not setup.on_cpu or length < 8192)


def _functions(setup: Setup, dtype: str) -> Iterator[Group]:
    """Each `mask_mod` against the built-in option for the same mask, or against plain attention if there is none."""
    with_option: tuple[Mask | None, ...] = (None, "window", "packed")
    without_option: tuple[Mask, ...] = ("prefix", "neighbourhood")
    for task, length in itertools.product(setup.tasks, setup.pick(cpu=([1024], [4096]), gpu=([4096], [4096, 16384]))):
        plain = setup.case(task, dtype, length, setup.usual_dim)
        for mask in with_option:
            built_in = replace(plain, causal=True, mask=mask)
            yield Group([built_in, replace(built_in, as_function=True)])
        functions = (replace(plain, mask=mask, as_function=True) for mask in without_option)
        yield Group([plain, *functions, replace(plain, relative_bias=True)])


def _long_functions(setup: Setup, dtype: str) -> Iterator[Group]:
    """The attention of T5-small at 16,384 tokens, and neighbourhood attention over a 256 x 256 image."""
    text = replace(setup.case("forward+backward", dtype, 16384, 64), batch=1, heads=8, key_heads=8)
    yield Group([text, replace(text, relative_bias=True)], with_peers=False)
    image = replace(text, queries=65536, keys=65536, heads=1, key_heads=1)
    yield Group([image, replace(image, mask="neighbourhood", as_function=True)], with_peers=False)


def _derivatives(setup: Setup, dtype: str) -> Iterator[Group]:
    """Each derivative against the pass that it differentiates. The third order has no fused kernel."""
    groups: tuple[tuple[Task, ...], ...] = (
        ("forward", "jvp", "jvp-of-jvp"),
        ("forward+backward", "jvp-of-grad", "grad-of-grad", "grad-of-jvp", "jvp-of-jvp-of-grad"),
    )
    for length in setup.lengths or [setup.pick(cpu=(1024, 8192), gpu=(4096, 8192))]:
        case = setup.case("forward", dtype, length, 64)
        case = replace(case, batch=1, heads=4, key_heads=4) if setup.on_cpu else case
        yield from (Group([replace(case, task=task) for task in tasks]) for tasks in groups)


def _head_dims(setup: Setup, dtype: str) -> Iterator[Group]:
    for task in setup.tasks:
        case = setup.case(task, dtype, setup.pick(cpu=(1024, 2048), gpu=(4096, 4096)), 128, causal=True)
        yield Group([replace(case, head_dim=192, value_head_dim=dim) for dim in (192, 128)])


def _layout(layout: Layout, setup: Setup, dtype: str) -> Iterator[Group]:
    for task in setup.tasks:
        case = setup.case(task, dtype, setup.pick(cpu=(512, 1024), gpu=(2048, 2048)), setup.usual_dim, 4, causal=True)
        yield Group([case, replace(case, layout=layout)])


def _models(setup: Setup, dtype: str) -> Iterator[Group]:
    """The attention of Llama 3 8B, alone and on packed documents; of Gemma 2 9B; and part of DeepSeek-V3's."""
    length = setup.pick(cpu=(512, 1024), gpu=(8192, 8192))
    for task in setup.tasks:
        llama = replace(setup.case(task, dtype, length, 128, causal=True), batch=1, heads=32, key_heads=8)
        yield Group([llama, replace(llama, mask="packed")])
        # The soft cap is lower than Gemma's, so that the check would notice a contender that ignored it.
        yield Group([replace(llama, heads=16, head_dim=256, value_head_dim=256, soft_cap=3)])
        yield Group([replace(llama, key_heads=32, head_dim=192)])


def _training(setup: Setup, dtype: str) -> Iterator[Group]:
    data, model = (setup.devices, 1) if setup.devices % 2 else (setup.devices // 2, 2)
    length = setup.pick(cpu=(512, 1024), gpu=(2048, 4096))
    case = setup.case("training step", dtype, length, setup.usual_dim, causal=True)
    yield Group([replace(case, batch=2 * data, data_shards=data, model_shards=model)])


def _short(setup: Setup, dtype: str) -> Iterator[Group]:
    for task, (batch, length) in itertools.product(setup.tasks, [(1, 16), (1, 64), (1, 256), (32, 16), (32, 64)]):
        yield Group([replace(setup.case(task, dtype, length, 64, causal=True), batch=batch)])


def _tiny(setup: Setup, dtype: str) -> Iterator[Group]:
    """Large batches of a few tokens, as in sets, tables and the windows of an image; and calls with almost no work."""
    shapes = [(2048, 8, 4, 16), (8192, 2, 4, 16), (1024, 16, 4, 4), (512, 17, 4, 32), (256, 49, 3, 32)]
    for task in setup.tasks:
        for batch, length, heads, dim in shapes if setup.full else shapes[:1]:
            case = replace(setup.case(task, dtype, length, dim), batch=batch, heads=heads, key_heads=heads)
            yield Group([case, replace(case, shared_bias=True)])
        if setup.full:
            yield Group([replace(setup.case(task, dtype, 8, 16), batch=1, heads=1, key_heads=1)])
    if setup.full:  # Forward only: with a single key, dQ and dK are zero and have no relative error to check.
        yield Group([replace(setup.case("forward", dtype, 512, 64), batch=8, keys=1)])


def _scaling(setup: Setup, dtype: str) -> Iterator[Group]:
    case = setup.case("forward+backward", dtype, setup.pick(cpu=(512, 1024), gpu=(4096, 4096)), 64, causal=True)
    yield Group([case, replace(case, queries=10 * case.queries, keys=10 * case.keys)], with_peers=False)
    length = setup.pick(cpu=(2**14, 2**18), gpu=(2**16, 2**18))
    case = replace(case, batch=1, queries=length, keys=length, heads=1, key_heads=1, mask="packed", document=256)
    yield Group([case, replace(case, queries=4 * length, keys=4 * length)], with_peers=False)


def _one_key_head(task: Task, dtype: str, length: int) -> Case:
    return Case(task, dtype, 1, length, length, heads=16, key_heads=1, head_dim=128, value_head_dim=128, causal=True)


def _with_lists(dense: Case) -> list[Case]:
    """The case, and the same with 1,024 keys for each query: as single tokens, and as blocks of 64."""
    return [dense, *(replace(dense, chosen=1024, block_size=size) for size in (1, 64))]


def _sparse(setup: Setup, dtype: str) -> Iterator[Group]:
    """Sparse against dense attention. The lists keep their size, so the lengths show how the time grows."""
    lengths = setup.pick(cpu=([4096], [2048, 4096, 8192, 16384]), gpu=([16384], [4096, 16384, 65536]))
    for task, length in itertools.product(setup.tasks, setup.lengths or lengths):
        yield Group(_with_lists(_one_key_head(task, dtype, length)), with_peers=False)


def _sparse_latent(setup: Setup, dtype: str) -> Iterator[Group]:
    """DSA's latent keys, against the same heads in the expanded form in which dense MLA trains."""
    lengths = setup.pick(cpu=([2048], [4096, 8192]), gpu=([16384], [16384, 65536]))
    for task, length in itertools.product(setup.tasks, setup.lengths or lengths):
        case = _one_key_head(task, dtype, length)
        latent = replace(case, head_dim=576, value_head_dim=512, latent=True, chosen=1024)
        yield Group([replace(case, key_heads=case.heads, head_dim=192), latent], with_peers=False)


def _sparse_decode(setup: Setup, dtype: str) -> Iterator[Group]:
    """A sparse decoding step against a dense one, on a paged cache of ordinary keys and on one of latent keys."""
    batch = setup.pick(cpu=(2, 4), gpu=(16, 32))
    lengths = setup.pick(cpu=([8192], [2048, 8192, 32768]), gpu=([32768], [8192, 131072]))
    for length in setup.lengths or lengths:
        step = replace(_one_key_head("forward", dtype, 1), batch=batch, causal=False, page_size=64)
        step = replace(step, keys=-(-length // 64) * 64)
        yield Group(_with_lists(step), with_peers=False)
        yield Group(_with_lists(replace(step, head_dim=576, value_head_dim=512, latent=True))[:2], with_peers=False)


def _top_keys(setup: Setup, dtype: str) -> Iterator[Group]:
    lengths = setup.pick(cpu=([4096], [4096, 16384]), gpu=([16384], [16384, 65536]))
    for length in setup.lengths or lengths:
        yield Group([replace(_one_key_head("top keys", dtype, length), chosen=min(1024, length))])


def _memory(setup: Setup, dtype: str) -> Iterator[Group]:
    case = setup.case("forward+backward", dtype, 32768, 64, causal=True)
    yield Group([replace(case, batch=1, heads=8, key_heads=8)], timed=False)


SUITES: dict[str, Callable[[Setup, str], Iterator[Group]]] = {
    "forward": functools.partial(_grid, "forward"),
    "backward": functools.partial(_grid, "forward+backward"),
    "decode": _decode,
    "serving": _serving,
    "masks": _masks,
    "head-dims": _head_dims,
    "time-major": functools.partial(_layout, Layout.TIME_MAJOR),
    "heads-first": functools.partial(_layout, Layout.HEADS_FIRST),
    "models": _models,
    "training": _training,
    "functions": _functions,
    "long-functions": _long_functions,
    "derivatives": _derivatives,
    "short": _short,
    "tiny": _tiny,
    "scaling": _scaling,
    "sparse": _sparse,
    "sparse-latent": _sparse_latent,
    "sparse-decode": _sparse_decode,
    "top-keys": _top_keys,
    "memory": _memory,
}
QUICK = ("forward", "backward", "decode", "masks", "head-dims", "time-major", "heads-first", "models", "training")
TAKE_LENGTHS = ("forward", "backward", "derivatives", "sparse", "sparse-latent", "sparse-decode", "top-keys")


def groups_of(suite: str, setup: Setup) -> list[Group]:
    dtypes = _dtypes(setup, both_on_cpu=suite in ("forward", "backward", "decode", "serving", "memory"))
    return [group for dtype in dtypes for group in SUITES[suite](setup, dtype)]


def _dtypes(setup: Setup, both_on_cpu: bool = False) -> tuple[str, ...]:
    on_cpu = ("float32", "bfloat16") if both_on_cpu else ("float32",)
    return setup.dtypes or (on_cpu if setup.on_cpu else ("bfloat16",))
