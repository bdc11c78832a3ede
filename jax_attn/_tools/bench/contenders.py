"""Who can take part on this machine."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_attn._api.defaults import Name
from jax_attn._tools.bench import engines, with_jax
from jax_attn._tools.bench.inputs import Inputs
from jax_attn._tools.bench.report import OURS
from jax_attn._tools.bench.suites import Group
from jax_attn._tools.bench.trial import Framework, Trial

_ENGINES = ("openvino", "onnxruntime")
PEERS = (
    "jax.nn-xla",
    "jax.nn-cudnn",
    "torch-flash",
    "torch-cudnn",
    "torch-efficient",
    "torch-flex",
    "tokamax",
    *_ENGINES,
)
_PLATFORMS = dict.fromkeys(("jax.nn-cudnn", "torch-cudnn", "torch-efficient"), "cuda") | dict.fromkeys(_ENGINES, "cpu")


class Field(NamedTuple):
    contenders: dict[str, Callable[[Inputs], Trial]]  # Ours first.
    absent: dict[str, str]
    frameworks: list[Framework]


def find(platform: str, implementation: Name | None, peers: Sequence[str] | None) -> Field:
    """`peers` is by default all that suit the platform."""
    field = Field({OURS: functools.partial(with_jax.prepare, with_jax.Ours(implementation))}, {}, [with_jax])
    suited = [name for name in PEERS if _PLATFORMS.get(name, platform) == platform]
    for name in suited if peers is None else peers:
        library, _, backend = name.partition("-")
        try:
            if name not in suited:
                raise RuntimeError(f"it needs a {_PLATFORMS[name].upper()} device as JAX's default")
            if name in _ENGINES:
                engine = importlib.import_module(f"jax_attn._tools.bench.with_{name}").engine
                field.contenders[name] = functools.partial(engines.prepare, engine)
            elif library == "torch":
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


def takes_part(name: str, suite: str, group: Group) -> bool:
    if name != OURS and not group.with_peers:
        return False
    if name == "torch-flex":  # It takes long to compile, and is not how PyTorch runs the other cases.
        return suite == "functions"
    tasks = {case.task for case in group.cases}
    if name in _ENGINES:
        return tasks == {"forward"}
    # Only JAX's functions can be compiled without running, transformed at will, or put in a sharded program.
    return not name.startswith("torch") or (group.timed and tasks <= {"forward", "forward+backward"})
