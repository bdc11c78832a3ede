"""The cases of each suite, for a CPU and for an accelerator, in a quick and a full size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax_attn._tools.bench.case import Case, Mask, Task


class Group(NamedTuple):
    """Cases whose samples are interleaved. The first is the baseline of the others."""

    cases: list[Case]
    with_peers: bool = True
    timed: bool = True  # Otherwise it is only compiled, for its memory.


@dataclass(frozen=True)
class Breadth:
    """What the cases depend on. An empty tuple leaves the choice to each suite."""

    on_cpu: bool
    full: bool
    cores: int
    devices: int
    dtypes: tuple[str, ...] = ()
    lengths: tuple[int, ...] = ()
    head_dims: tuple[int, ...] = ()

    def pick(self, *, cpu: tuple[Any, Any], gpu: tuple[Any, Any]) -> Any:
        """One of two (quick, full) pairs."""
        return (cpu if self.on_cpu else gpu)[self.full]

    @property
    def all_dtypes(self) -> tuple[str, ...]:
        return self.dtypes or (("float32", "bfloat16") if self.on_cpu else ("bfloat16",))

    @property
    def few_dtypes(self) -> tuple[str, ...]:
        return self.dtypes or self.all_dtypes[:1]

    def case(self, task: Task, dtype: str, length: int, dim: int, batch: int = 1, **more: Any) -> Case:
        """Self-attention with enough heads for every core, or with 16,384 tokens of width 2,048 for a GPU."""
        width = self.pick(cpu=(256, 512), gpu=(2048, 2048))
        batch = max(batch, self.cores * 128 // width if self.on_cpu else 16384 // length)
        heads = max(1, width // dim)
        sizes: dict[str, Any] = {"queries": length, "keys": length, "heads": heads, "key_heads": heads}
        return Case(task=task, dtype=dtype, batch=batch, head_dim=dim, value_head_dim=dim, **sizes, **more)


def _grid(breadth: Breadth, task: Task) -> Iterator[Group]:
    lengths = breadth.pick(cpu=((512, 2048), (512, 2048, 4096)), gpu=((1024, 8192), (1024, 2048, 4096, 8192, 16384)))
    dims = breadth.pick(cpu=((64,), (64, 128)), gpu=((128,), (64, 128, 256)))
    for dtype in breadth.all_dtypes:
        for dim in breadth.head_dims or dims:
            for causal in (False, True):
                for length in breadth.lengths or lengths:
                    yield Group([breadth.case(task, dtype, length, dim, causal=causal)])


def _forward(breadth: Breadth) -> Iterator[Group]:
    return _grid(breadth, "forward")


def _backward(breadth: Breadth) -> Iterator[Group]:
    return _grid(breadth, "forward+backward")


def _decode(breadth: Breadth) -> Iterator[Group]:
    sizes = breadth.pick(
        cpu=([(1, 8192)], [(1, 8192), (8, 1024)]), gpu=([(16, 8192)], [(16, 8192), (1, 131072), (128, 1024)])
    )
    for dtype in breadth.all_dtypes:
        for at, (batch, keys) in enumerate(sizes):
            step = replace(breadth.case("forward", dtype, 1, 128), batch=batch, keys=keys, heads=32, key_heads=8)
            yield Group([step, replace(step, mask="part-filled")] if breadth.full and at == 0 else [step])


def _serving(breadth: Breadth) -> Iterator[Group]:
    """Decoding, with each way to store a cache beside the plain one."""
    batch, keys = breadth.pick(cpu=((2, 8192), (8, 32768)), gpu=((16, 8192), (32, 32768)))
    for dtype in breadth.all_dtypes:
        step = replace(breadth.case("forward", dtype, 1, 128), batch=batch, keys=keys, heads=32, key_heads=8)
        paged = [replace(step, page_size=size) for size in (16, 256)]
        quantised = [replace(paged[0], cache_dtype=name) for name in ("int8", "float8_e4m3fn") if dtype != "float32"]
        uneven = replace(paged[0], mask="uneven")
        yield Group([step, *paged, *quantised, uneven], with_peers=False)
    for dtype in breadth.few_dtypes:
        latent = replace(paged[0], dtype=dtype, keys=keys // 4, heads=16, key_heads=1, head_dim=576, value_head_dim=512)
        yield Group([replace(latent, latent=True)], with_peers=False)
        for capacity in (1024, keys):
            unrolled = replace(step, dtype=dtype, batch=1, keys=capacity, key_heads=4, mask="part-filled", layers=8)
            yield Group([unrolled, replace(unrolled, scanned=True)], with_peers=False)


def _masks(breadth: Breadth) -> Iterator[Group]:
    masks: tuple[Mask | None, ...] = (None, "padding", "window", "packed", "packed-dense")
    for dtype in breadth.few_dtypes:
        for length in breadth.pick(cpu=((1024,), (1024, 8192)), gpu=((4096,), (8192,))):
            causal = breadth.case("forward+backward", dtype, length, 64 if breadth.on_cpu else 128, 2, causal=True)
            # On a CPU the peers would take minutes over the long one.
            yield Group([replace(causal, mask=mask) for mask in masks], with_peers=not breadth.on_cpu or length < 8192)


def _functions(breadth: Breadth) -> Iterator[Group]:
    """Each mask as a function beside the option for it; and beside plain attention, those that have no option."""
    masks: tuple[Mask | None, ...] = (None, "window", "packed")
    dim = 64 if breadth.on_cpu else 128
    for dtype in breadth.few_dtypes:
        for task in _tasks(breadth):
            for length in breadth.pick(cpu=((1024,), (4096,)), gpu=((4096,), (4096, 16384))):
                plain = breadth.case(task, dtype, length, dim)
                for mask in masks:
                    built_in = replace(plain, causal=True, mask=mask)
                    yield Group([built_in, replace(built_in, as_function=True)])
                own: tuple[Mask, ...] = ("prefix", "neighbourhood")
                functions = (replace(plain, mask=mask, as_function=True) for mask in own)
                yield Group([plain, *functions, replace(plain, relative_bias=True)])


def _long_functions(breadth: Breadth) -> Iterator[Group]:
    """The attention of T5-small at 16,384 tokens, and a 256 x 256 image."""
    for dtype in breadth.few_dtypes:
        text = replace(breadth.case("forward+backward", dtype, 16384, 64), batch=1, heads=8, key_heads=8)
        yield Group([text, replace(text, relative_bias=True)], with_peers=False)
        image = replace(text, queries=65536, keys=65536, heads=1, key_heads=1)
        yield Group([image, replace(image, mask="neighbourhood", as_function=True)], with_peers=False)


def _derivatives(breadth: Breadth) -> Iterator[Group]:
    """Each beside the pass that it differentiates. No kernel has the third order."""
    for dtype in breadth.few_dtypes:
        for length in breadth.lengths or breadth.pick(cpu=((1024,), (8192,)), gpu=((4096,), (8192,))):
            case = breadth.case("forward", dtype, length, 64)
            case = replace(case, batch=1, heads=4, key_heads=4) if breadth.on_cpu else case
            groups: tuple[tuple[Task, ...], ...] = (
                ("forward", "jvp", "jvp-of-jvp"),
                ("forward+backward", "jvp-of-grad", "grad-of-grad", "grad-of-jvp", "jvp-of-jvp-of-grad"),
            )
            yield from (Group([replace(case, task=task) for task in tasks]) for tasks in groups)


def _tasks(breadth: Breadth) -> tuple[Task, ...]:
    return ("forward", "forward+backward") if breadth.full else ("forward+backward",)


def _head_dims(breadth: Breadth) -> Iterator[Group]:
    for dtype in breadth.few_dtypes:
        for task in _tasks(breadth):
            padded = breadth.case(task, dtype, breadth.pick(cpu=(1024, 2048), gpu=(4096, 4096)), 128, causal=True)
            yield Group([replace(padded, head_dim=192, value_head_dim=dim) for dim in (192, 128)])


def _time_major(breadth: Breadth) -> Iterator[Group]:
    for dtype in breadth.few_dtypes:
        for task in _tasks(breadth):
            length = breadth.pick(cpu=(512, 1024), gpu=(2048, 2048))
            case = breadth.case(task, dtype, length, 64 if breadth.on_cpu else 128, 4, causal=True)
            yield Group([case, replace(case, time_major=True)])


def _models(breadth: Breadth) -> Iterator[Group]:
    """The attention of Llama 3 8B, alone and on packed documents; of Gemma 2 9B; and part of DeepSeek-V3's."""
    for dtype in breadth.few_dtypes:
        for task in _tasks(breadth):
            length = breadth.pick(cpu=(512, 1024), gpu=(8192, 8192))
            grouped = replace(breadth.case(task, dtype, length, 128, causal=True), batch=1, heads=32, key_heads=8)
            yield Group([grouped, replace(grouped, mask="packed")])
            # The cap is lower than a model's, so that the check would notice if it were dropped.
            yield Group([replace(grouped, heads=16, head_dim=256, value_head_dim=256, soft_cap=3)])
            yield Group([replace(grouped, key_heads=32, head_dim=192)])


def _training(breadth: Breadth) -> Iterator[Group]:
    model = 1 if breadth.devices % 2 else 2
    mesh = {"data_shards": breadth.devices // model, "model_shards": model}
    length, dim = breadth.pick(cpu=((512, 64), (1024, 64)), gpu=((2048, 128), (4096, 128)))
    for dtype in breadth.few_dtypes:
        case = breadth.case("training step", dtype, length, dim, causal=True, **mesh)
        yield Group([replace(case, batch=2 * case.data_shards)])


def _short(breadth: Breadth) -> Iterator[Group]:
    for dtype in breadth.few_dtypes:
        for task in _tasks(breadth):
            for batch in (1, 32):
                for length in (16, 64, 256) if batch == 1 else (16, 64):
                    yield Group([replace(breadth.case(task, dtype, length, 64, causal=True), batch=batch)])


def _tiny(breadth: Breadth) -> Iterator[Group]:
    """Large batches of a few tokens, as in sets, tables and the windows of an image; and calls with almost no work."""
    shapes = [(2048, 8, 4, 16), (8192, 2, 4, 16), (1024, 16, 4, 4), (512, 17, 4, 32), (256, 49, 3, 32)]
    for dtype in breadth.few_dtypes:
        for task in _tasks(breadth):
            for batch, length, heads, dim in shapes if breadth.full else shapes[:1]:
                case = replace(breadth.case(task, dtype, length, dim), batch=batch, heads=heads, key_heads=heads)
                yield Group([case, replace(case, shared_bias=True)])
            if breadth.full:
                yield Group([replace(breadth.case(task, dtype, 8, 16), batch=1, heads=1, key_heads=1)])
        if breadth.full:  # Its dQ and dK are zero, so they have no relative error to check.
            yield Group([replace(breadth.case("forward", dtype, 512, 64), batch=8, keys=1)])


def _scaling(breadth: Breadth) -> Iterator[Group]:
    length = breadth.pick(cpu=(512, 1024), gpu=(4096, 4096))
    for dtype in breadth.few_dtypes:
        case = breadth.case("forward+backward", dtype, length, 64, causal=True)
        yield Group([case, replace(case, queries=10 * length, keys=10 * length)], with_peers=False)
        length = breadth.pick(cpu=(2**14, 2**18), gpu=(2**16, 2**18))
        case = replace(case, batch=1, queries=length, keys=length, heads=1, key_heads=1, mask="packed", document=256)
        yield Group([case, replace(case, queries=4 * length, keys=4 * length)], with_peers=False)


def _memory(breadth: Breadth) -> Iterator[Group]:
    for dtype in breadth.all_dtypes:
        case = breadth.case("forward+backward", dtype, 32768, 64, causal=True)
        yield Group([replace(case, batch=1, heads=8, key_heads=8)], timed=False)


SUITES: dict[str, Callable[[Breadth], Iterator[Group]]] = {
    "forward": _forward,
    "backward": _backward,
    "decode": _decode,
    "serving": _serving,
    "masks": _masks,
    "head-dims": _head_dims,
    "time-major": _time_major,
    "models": _models,
    "training": _training,
    "functions": _functions,
    "long-functions": _long_functions,
    "derivatives": _derivatives,
    "short": _short,
    "tiny": _tiny,
    "scaling": _scaling,
    "memory": _memory,
}
QUICK = ("forward", "backward", "decode", "masks", "head-dims", "time-major", "models", "training")
