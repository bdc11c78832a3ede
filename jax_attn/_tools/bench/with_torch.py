"""The contenders that are PyTorch's fused kernels. Importing this module imports PyTorch."""

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any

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
from jax_attn._tools.bench.trial import Trial

# On a CPU, "flash" is the one fused kernel. On a GPU it is FlashAttention-2.
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def device() -> torch.device:
    """JAX's default device. Raises if PyTorch cannot use it."""
    ours = jax.local_devices()[0]
    if ours.platform == "cpu":
        return torch.device("cpu")
    if ours.platform != "gpu" or not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} cannot use the {ours.device_kind}")
    return torch.device("cuda", ours.local_hardware_id)


def prepare(backend: str, inputs: Inputs) -> Trial:
    """PyTorch compiles nothing ahead, so all happens in `check`."""

    def check() -> tuple[float, Work]:
        passes, wait = _passes(inputs.case, _flex if backend == "flex" else _fused), _waiter()
        context = contextlib.nullcontext if backend == "flex" else functools.partial(sdpa_kernel, BACKENDS[backend])

        def arguments(cotangent: str, copy: int = 0) -> list[Tensor]:
            names = ("query", "key", "value", cotangent)[: 3 if inputs.case.task == "forward" else 4]
            return [inputs.placed(_place, name, copy) for name in names]

        probing = arguments("probe")
        # The reason for a refusal comes as warnings, before an error that gives none.
        with warnings.catch_warnings(record=True) as caught, context():
            warnings.simplefilter("always")
            try:
                results, peak = _with_peak_memory(lambda: passes(*probing))
            except RuntimeError as error:
                reasons = [str(warning.message).partition(" (Triggered")[0] for warning in caught]
                reasons = [text for text in reasons if "not used because" not in text and "disabled" not in text]
                is_refusal = "No available kernel" in str(error) or "No viable backend" in str(error)
                raise (NotImplementedError(reasons[0]) if is_refusal and reasons else error) from None
        trial.result_bytes = sum(x.nbytes for x in results)
        trial.temporary_bytes = max(0, peak - trial.result_bytes)
        turns = itertools.cycle([arguments("d_output", copy) for copy in range(inputs.copies)])
        work = Work(lambda: passes(*next(turns)), wait, context)
        return inputs.error_of([_to_numpy(x) for x in results]), work

    trial = Trial(check)
    return trial


def _fused(case: Case) -> Callable[..., Tensor]:
    if case.soft_cap or case.relative_bias:
        raise NotImplementedError(f"it has no {'soft cap' if case.soft_cap else 'relative bias'}")
    if case.shared_bias:
        raise NotImplementedError("the benchmark does not give it a bias")
    options: dict[str, Any] = {"is_causal": case.causal, "enable_gqa": case.key_heads != case.heads}
    # Causal attention over padded examples needs no mask, and a part-filled cache is sliced.
    if case.as_function or case.mask in ("window", "packed", "packed-dense"):
        hidden = ~torch.from_numpy(case.visible()).to(device())
        zeros = torch.zeros(hidden.shape, dtype=getattr(torch, case.dtype), device=device())
        options |= {"is_causal": False, "attn_mask": zeros.masked_fill_(hidden, -torch.inf)[None, None]}
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, **options)


def _flex(case: Case) -> Callable[..., Tensor]:
    """Its block mask is built beforehand, and not timed."""
    if case.task != "forward" and device().type == "cpu":
        raise NotImplementedError("it has no backward pass on a CPU")
    options: dict[str, Any] = {"enable_gqa": case.key_heads != case.heads}
    if case.causal or case.mask:
        documents = _place(case.documents())
        sizes = (case.batch if case.mask == "packed" else None, None, case.queries, case.keys)
        options["block_mask"] = create_block_mask(
            lambda b, h, q, k: case.mask_mod(documents, b, h, q, k), *sizes, device()
        )
    if case.relative_bias:
        table, buckets = map(_place, relative_bias_of(case).values())
        options["score_mod"] = lambda score, b, h, q, k: score + case.relative_biases(table, buckets, h, q, k)
    torch._dynamo.config.recompile_limit = 1024  # After that many cases it would run unfused.
    return functools.partial(torch.compile(flex_attention, dynamic=False), **options)


def _passes(case: Case, attention_for: Callable[[Case], Callable[..., Tensor]]) -> Callable[..., list[Tensor]]:
    """It reads the same memory layout as the others, through views, which is how models call it."""
    attend = attention_for(case)
    filled = int(case.lengths()[1].max())
    to_heads_first, back = ((1, 2, 0, 3), (2, 0, 1, 3)) if case.time_major else ((0, 2, 1, 3), (0, 2, 1, 3))

    def passes(*arrays: Tensor) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in arrays[:3]] if arrays[3:] else arrays
        query, key, value = (x.permute(to_heads_first) for x in leaves)
        if filled < case.keys:
            key, value = key[:, :, :filled], value[:, :, :filled]
        output = attend(query, key, value).permute(back)
        return [output.detach(), *torch.autograd.grad(output, leaves, arrays[3])] if arrays[3:] else [output]

    return passes


def _with_peak_memory(function: Callable[[], list[Tensor]]) -> tuple[list[Tensor], int]:
    """The results, and the most that was allocated at one time during the call."""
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


def _place(array: np.ndarray) -> Tensor:
    """NumPy has no bfloat16 that PyTorch knows, so the bits travel as integers. The copy is aligned."""
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device(), copy=True)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.cpu().numpy().view(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def _waiter() -> Callable[[Any], None]:
    where = device()
    return (lambda _: torch.cuda.synchronize(where)) if where.type == "cuda" else (lambda _: None)


def matrix_product(size: int, dtype: str) -> Work:
    a, b, out = (_place(noise(seed, (size, size), dtype)) for seed in range(3))
    return Work(lambda: torch.matmul(a, b, out=out), _waiter())


def copy(size: int) -> Work:
    source, target = (_place(noise(seed, (size // 4,), "float32")) for seed in range(2))
    return Work(lambda: target.copy_(source), _waiter())
