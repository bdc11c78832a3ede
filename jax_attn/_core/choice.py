"""Which implementation serves a problem, and why the others do not."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import jax

from jax_attn._backends.backend import Backend
from jax_attn._backends.blockwise import Blockwise
from jax_attn._backends.cpu.backend import Cpu, processor
from jax_attn._backends.cuda.gpus import capability_of, capability_of_device
from jax_attn._backends.cuda.sm80 import Sm80
from jax_attn._backends.cuda.sm90 import Sm90
from jax_attn._backends.cudnn import limits as cudnn_limits
from jax_attn._backends.cudnn.backend import Cudnn
from jax_attn._backends.reference import Xla
from jax_attn._problem import Config, Pass, Problem, Target
from jax_attn._problem.passes import FORWARD, BackwardPass
from jax_attn._problem.softmax import OutputRemainder
from jax_attn._problem.sparse import ChosenKeys

BLOCKWISE, CUDNN = Blockwise(), Cudnn()
# In order of preference, among those with no drawback. cuDNN has one wherever it is not known to be faster.
BACKENDS: dict[str, Backend] = {each.name: each for each in (Sm90(), CUDNN, Sm80(), Cpu(), BLOCKWISE, Xla())}

_warned_of: set[str] = set()


class Ranking(NamedTuple):
    able: list[Backend]  # In order of preference.
    refused: dict[str, str]  # By name: why each of the other candidates cannot serve.

    @property
    def best(self) -> Backend | None:
        """None if the `implementation` that was named cannot serve."""
        return next(iter(self.able), None)


def target_of(platform: str, config: Config) -> Target:
    if platform != "cuda":
        return Target(platform, device_kind=processor() if platform == "cpu" else platform)
    if config.arch is not None:
        return Target(platform, capability_of(config.arch), device_kind=config.arch)
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError as error:
        raise RuntimeError(
            "Attention is being compiled for CUDA, but JAX finds no GPU to take the architecture from. "
            "Name one: `with jax_attn.use_implementation(None, arch='sm_90'): ...`."
        ) from error
    return Target(platform, capability_of_device(device), device.core_count, device.device_kind)


def backends_named(implementation: str | None) -> list[Backend]:
    """The backends that a value of `implementation` allows, in order of preference."""
    return [backend for backend in BACKENDS.values() if implementation in (None, backend.name, backend.group)]


def platform_of(implementation: str | None) -> str | None:
    """The platform that a value of `implementation` needs, if any."""
    return backends_named(implementation)[0].platform if implementation else None


def refusal(backend: Backend, problem: Problem, pass_: Pass = FORWARD) -> str:
    """Why `backend` cannot serve; empty when it can."""
    if backend.platform and backend.platform != problem.target.platform:
        return f"it needs a {backend.platform.upper()} device, and the call is compiled for {problem.target}"
    return "; ".join(backend.refusals(problem, pass_))


def rank(problem: Problem, pass_: Pass = FORWARD) -> Ranking:
    asked = problem.config.implementation
    candidates = backends_named(asked)
    if asked is None and CUDNN.drawbacks(problem):
        candidates.remove(CUDNN)  # It is no fallback either: a call that our kernels refuse would get it by surprise.
    refused = {backend.name: reason for backend in candidates if (reason := refusal(backend, problem, pass_))}
    able = (backend for backend in candidates if backend.name not in refused)
    return Ranking(sorted(able, key=lambda backend: bool(backend.drawbacks(problem))), refused)


def choose(problem: Problem, pass_: Pass) -> Backend:
    """Raises if a named implementation cannot serve, and warns if the automatic choice is not fused."""
    able, refused = rank(problem, pass_)
    if not able and problem.config.implementation is None:  # `blockwise` refuses nothing else.
        raise NotImplementedError(
            "`batch_invariant=True` needs one of jax_attn's kernels, and none serves this call:"
            f"{_why_no_kernel(problem, refused)}\nChange the call to fit one, or leave `batch_invariant` out."
        )
    if not able:
        raise NotImplementedError(
            f"`implementation={problem.config.implementation!r}` cannot serve this call:{_listed(refused)}\n"
            "Pass `implementation=None` to get one that can."
        )
    backend = able[0]
    if backend is BLOCKWISE and problem.config.implementation is None:
        reasons = _why_no_kernel(problem, refused)
        warn_once(
            f"jax_attn falls back to `blockwise`, which is plain JAX and slower than its kernels:{reasons}\n"
            "Pass `implementation='blockwise'` to accept that without this warning."
        )
    return backend


def unfused_derivatives(backend: Backend, problem: Problem) -> str:
    """Names the derivatives that `backend` leaves to `blockwise`."""
    if problem.config.find(ChosenKeys):
        return "forward-mode and higher derivatives of sparse attention"
    return f"derivatives above order {backend.highest_order}"


def higher_order_warning(backend: Backend, problem: Problem) -> str:
    return (
        f"jax_attn runs {unfused_derivatives(backend, problem)} on `blockwise`, since `{backend.name}` has no kernel "
        "for them. That is plain JAX in linear memory, and the other passes stay fused. Filter this warning to accept "
        "that."
    )


def performance_warning(problem: Problem, pass_: Pass) -> str | None:
    """Returns a warning if cuDNN would probably be much faster than the automatic choice, and the user can get it."""
    config = problem.config
    if config.implementation or not cudnn_limits.is_faster(problem):
        return None
    is_needlessly_precise = config.precise_gradients and not config.find(OutputRemainder)
    if is_needlessly_precise:
        problem = replace(problem, config=replace(config, precise_gradients=False))
    if CUDNN.unsupported_options(problem) or cudnn_limits.common_refusals(problem):
        return None
    if isinstance(pass_, BackwardPass) and cudnn_limits.backward_refusals(problem):
        return None
    if missing := cudnn_limits.installation_refusals(problem):
        remedy = f"But {missing[0]}. Install it, as `jax[cuda13]` does"
    elif differences := cudnn_limits.differences(problem):
        remedy = f"But {differences[0]}. If every row has one, pass `implementation='cudnn'`"
    elif is_needlessly_precise:
        remedy = "Where you take no derivative, pass `precise_gradients=False` to get it"
    else:
        return None
    return (
        "jax_attn has no kernels made for data-centre Blackwell, where cuDNN is probably several times as fast. "
        f"{remedy}; or pass `implementation='cuda'` to keep these kernels without this warning."
    )


def _why_no_kernel(problem: Problem, refused: dict[str, str]) -> str:
    local = {name: why for name, why in refused.items() if BACKENDS[name].platform == problem.target.platform}
    return _listed(local) or f"\n  there are kernels for CUDA and CPU, not for {problem.target}"


def _listed(refused: dict[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in refused.items())


def warn_once(message: str, subject: str | None = None) -> None:
    """Warns once in a process for each `subject`, which is by default the message itself."""
    if (subject or message) not in _warned_of:
        warnings.warn(message, stacklevel=1)
        _warned_of.add(subject or message)
