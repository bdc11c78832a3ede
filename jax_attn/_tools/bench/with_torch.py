"""The contenders that are PyTorch's fused kernels. Importing this module imports PyTorch."""

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from jax_attn._tools.bench.case import Case
from jax_attn._tools.bench.inputs import Inputs, noise, relative_bias_of
from jax_attn._tools.bench.timing import Work
from jax_attn._tools.bench.trial import FirstRun, Memory, Trial

# On a CPU, "flash" is the one fused kernel. On a GPU it is FlashAttention-2.
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def device() -> torch.device:
    """Returns PyTorch's name for JAX's default device. Raises if PyTorch cannot use it."""
    ours = jax.local_devices()[0]
    if ours.platform == "cpu":
        return torch.device("cpu")
    if ours.platform != "gpu" or not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} cannot use the {ours.device_kind}")
    return torch.device("cuda", ours.local_hardware_id)


def prepare(backend: str, inputs: Inputs) -> Trial:
    """PyTorch compiles nothing ahead of time, so everything happens in the first run."""
    return Trial(functools.partial(_first_run, backend, inputs))


def _first_run(backend: str, inputs: Inputs) -> FirstRun:
    passes = _passes(inputs.case, (_flex if backend == "flex" else _sdpa)(inputs.case))
    context = contextlib.nullcontext if backend == "flex" else functools.partial(sdpa_kernel, BACKENDS[backend])
    arguments = inputs.arguments(_put)
    # PyTorch gives its reasons for refusing a call as warnings, and then raises an error without them.
    with warnings.catch_warnings(record=True) as caught, context():
        warnings.simplefilter("always")
        try:
            results, peak = _with_peak_memory(lambda: passes(*arguments))
        except RuntimeError as error:
            reasons = [str(warning.message).partition(" (Triggered")[0] for warning in caught]
            reasons = [text for text in reasons if "not used because" not in text and "disabled" not in text]
            is_refusal = "No available kernel" in str(error) or "No viable backend" in str(error)
            raise (NotImplementedError(reasons[0]) if is_refusal and reasons else error) from None
    result_bytes = sum(x.nbytes for x in results)
    copies = itertools.cycle([inputs.arguments(_put, copy) for copy in range(inputs.copies)])
    work = Work(lambda: passes(*next(copies)), _waiter(), context)
    deviation = inputs.error_of([_to_numpy(x) for x in results])
    return FirstRun(deviation, work, Memory(max(0, peak - result_bytes), result_bytes))


def _sdpa(case: Case) -> Callable[..., Tensor]:
    if case.soft_cap or case.relative_bias:
        raise NotImplementedError(f"it has no {'soft cap' if case.soft_cap else 'relative bias'}")
    if case.shared_bias:
        raise NotImplementedError("the benchmark does not give it a bias")
    options: dict[str, object] = {"is_causal": case.causal, "enable_gqa": case.key_heads != case.heads}
    # Causal attention over padded examples needs no mask, and a part-filled cache is sliced.
    if case.as_function or case.mask in ("window", "packed", "packed-dense"):
        hidden = ~torch.from_numpy(case.visible()).to(device())
        zeros = torch.zeros(hidden.shape, dtype=getattr(torch, case.dtype), device=device())
        options |= {"is_causal": False, "attn_mask": zeros.masked_fill_(hidden, -torch.inf)[None, None]}
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, **options)


def _flex(case: Case) -> Callable[..., Tensor]:
    """FlexAttention. Its block mask is built beforehand, and is not timed."""
    if case.task != "forward" and device().type == "cpu":
        raise NotImplementedError("it has no backward pass on a CPU")
    options: dict[str, object] = {"enable_gqa": case.key_heads != case.heads}
    if case.causal or case.mask:
        documents = _put(case.documents())
        sizes = (case.batch if case.mask == "packed" else None, None, case.queries, case.keys, device())
        options["block_mask"] = create_block_mask(lambda b, h, q, k: case.mask_mod(documents, b, h, q, k), *sizes)
    if case.relative_bias:
        table, buckets = map(_put, relative_bias_of(case).values())
        options["score_mod"] = lambda score, b, h, q, k: score + case.relative_biases(table, buckets, h, q, k)
    torch._dynamo.config.recompile_limit = 1024  # Beyond this limit, later cases would run unfused.
    return functools.partial(torch.compile(flex_attention, dynamic=False), **options)


def _passes(case: Case, attention: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    """PyTorch takes [B,N,T,D]. It reads the other layouts through permuted views, which is how models call it."""
    filled = int(case.lengths()[1].max())
    to_heads_first = [axis % 4 for axis in (case.layout.batch_axis, case.layout.head_axis, case.layout.length_axis, -1)]
    back = np.argsort(to_heads_first).tolist()

    def passes(*arrays: Tensor) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in arrays[:3]] if arrays[3:] else arrays
        query, key, value = (x.permute(to_heads_first) for x in leaves)
        if filled < case.keys:
            key, value = key[:, :, :filled], value[:, :, :filled]
        output = attention(query, key, value).permute(back)
        return [output.detach(), *torch.autograd.grad(output, leaves, arrays[3])] if arrays[3:] else [output]

    return passes


def _with_peak_memory(function: Callable[[], list[Tensor]]) -> tuple[list[Tensor], int]:
    """Returns the function's results, and its peak memory use in bytes."""
    if device().type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device())
        before = torch.cuda.memory_allocated(device())
        return function(), torch.cuda.max_memory_allocated(device()) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        results = function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return results, max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def _put(array: np.ndarray) -> Tensor:
    """PyTorch does not know NumPy's bfloat16, so the bits are passed as integers. Copying also aligns them."""
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device(), copy=True)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.cpu().numpy().view(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def _waiter() -> Callable[[object], None]:
    where = device()
    return (lambda _: torch.cuda.synchronize(where)) if where.type == "cuda" else (lambda _: None)


def matrix_product(size: int, dtype: str) -> Work:
    a, b, out = (_put(noise(seed, (size, size), dtype)) for seed in range(3))
    return Work(lambda: torch.matmul(a, b, out=out), _waiter())


def copy(size: int) -> Work:
    source, target = (_put(noise(seed, (size // 4,), "float32")) for seed in range(2))
    return Work(lambda: target.copy_(source), _waiter())
