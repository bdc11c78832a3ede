"""Who can take part on this machine."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_attn._api.defaults import Name
from jax_attn._tools.bench import with_jax
from jax_attn._tools.bench.inputs import Inputs
from jax_attn._tools.bench.report import OURS
from jax_attn._tools.bench.trial import Framework, Trial

PEERS = ("jax.nn-xla", "jax.nn-cudnn", "torch-flash", "torch-cudnn", "torch-efficient", "torch-flex", "tokamax")
_NEED_CUDA = ("jax.nn-cudnn", "torch-cudnn", "torch-efficient")


class Field(NamedTuple):
    contenders: dict[str, Callable[[Inputs], Trial]]  # Ours first.
    absent: dict[str, str]
    frameworks: list[Framework]


def find(platform: str, implementation: Name | None, peers: Sequence[str] | None) -> Field:
    """`peers` is by default all that suit the platform."""
    field = Field({OURS: functools.partial(with_jax.prepare, with_jax.Ours(implementation))}, {}, [with_jax])
    for name in [name for name in PEERS if platform == "cuda" or name not in _NEED_CUDA] if peers is None else peers:
        library, _, backend = name.partition("-")
        try:
            if name in _NEED_CUDA and platform != "cuda":
                raise RuntimeError("it needs a CUDA device")
            if library == "torch":
                with_torch: Any = importlib.import_module("jax_attn._tools.bench.with_torch")
                with_torch.device()
                field.contenders[name] = functools.partial(with_torch.prepare, backend)
                field.frameworks[1:] = [with_torch]
            else:
                peer = with_jax.tokamax() if library == "tokamax" else with_jax.jax_nn(backend)
                field.contenders[name] = functools.partial(with_jax.prepare, peer)
        except Exception as error:  # A peer that does not suit the installed JAX fails to import in any way.
            is_missing = isinstance(error, ModuleNotFoundError) and error.name == library
            field.absent[name] = "not installed" if is_missing else str(error).partition("\n")[0]
    return field


def is_jax(name: str) -> bool:
    """Whether it can be compiled ahead, alone or within a sharded program."""
    return not name.startswith("torch")
