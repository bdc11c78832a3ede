"""Finds the contenders that can run on this machine: jax_attn, and the peers that it is compared with."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_attn._api.defaults import Name
from jax_attn._tools.bench import engines, ranking, with_jax
from jax_attn._tools.bench.inputs import Inputs
from jax_attn._tools.bench.report import OURS
from jax_attn._tools.bench.suites import Group
from jax_attn._tools.bench.trial import Framework, Trial

# Each peer's library, its backend within that library, and the platform that it is limited to.
PEERS = {
    "jax.nn-xla": ("jax", "xla", None),
    "jax.nn-cudnn": ("jax", "cudnn", "cuda"),
    "torch-flash": ("torch", "flash", None),
    "torch-cudnn": ("torch", "cudnn", "cuda"),
    "torch-efficient": ("torch", "efficient", "cuda"),
    "torch-flex": ("torch", "flex", None),
    "tokamax": ("tokamax", "", None),
    "openvino": ("openvino", "", "cpu"),
    "onnxruntime": ("onnxruntime", "", "cpu"),
    "lax.top_k": ("jax", "top_k", None),
}
_ENGINES = ("openvino", "onnxruntime")


class Lineup(NamedTuple):
    contenders: dict[str, Callable[[Inputs], Trial]]  # jax_attn is first.
    absent: dict[str, str]  # Each peer that cannot run, with the reason.
    frameworks: list[Framework]


def find(platform: str, implementation: Name | None, peers: Sequence[str] | None) -> Lineup:
    """`peers` defaults to all that suit the platform."""
    lineup = Lineup({OURS: functools.partial(with_jax.prepare, with_jax.Ours(implementation))}, {}, [with_jax])
    suited = [name for name, (*_, needed) in PEERS.items() if needed in (None, platform)]
    for name in suited if peers is None else peers:
        library, backend, needed = PEERS[name]
        try:
            if needed and name not in suited:
                raise RuntimeError(f"it needs a {needed.upper()} device as JAX's default")
            if library in _ENGINES:
                engine = importlib.import_module(f"jax_attn._tools.bench.with_{library}").compile_case
                lineup.contenders[name] = functools.partial(engines.prepare, engine)
            elif name == "lax.top_k":
                lineup.contenders[name] = functools.partial(ranking.prepare, ranking.chunked_top_keys)
            elif library == "torch":
                from jax_attn._tools.bench import with_torch

                with_torch.device()
                lineup.contenders[name] = functools.partial(with_torch.prepare, backend)
                lineup.frameworks[1:] = [with_torch]
            else:
                lineup.contenders[name] = functools.partial(with_jax.prepare, with_jax.peer(library, backend))
        except Exception as error:  # Importing a peer that does not suit the installed JAX can raise anything.
            is_missing = isinstance(error, ModuleNotFoundError) and error.name == library
            lineup.absent[name] = "not installed" if is_missing else str(error).partition("\n")[0]
    return lineup


def takes_part(name: str, suite: str, group: Group) -> bool:
    if name != OURS and not group.with_peers:
        return False
    if name != OURS and (name == "lax.top_k") != (group.cases[0].task == "top keys"):  # It alone ranks keys.
        return False
    if name == "torch-flex":  # It takes long to compile, and is not how PyTorch runs the other cases.
        return suite == "functions"
    library, tasks = PEERS[name][0] if name in PEERS else "jax", {case.task for case in group.cases}
    if library in _ENGINES:
        return tasks == {"forward"}
    # Only JAX's functions can be compiled without running, transformed at will, or put in a sharded program.
    return library != "torch" or (group.timed and tasks <= {"forward", "forward+backward"})
