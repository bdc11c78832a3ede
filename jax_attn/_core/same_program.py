"""What must be the same in every process of a job, for all of them to compile one program for their GPUs."""

import functools

import jax

from jax_attn._backends.cuda import nvrtc, verdicts
from jax_attn._backends.cudnn import jax_primitives
from jax_attn._core import choice, tuning_file
from jax_attn._core.sharding import hosts
from jax_attn._problem import Config
from jax_attn._problem.tuning import Winner


def require_alike_hosts(config: Config) -> None:
    """With these facts alike and no fallback after a veto, every process chooses the same kernels."""
    if not hosts.are_several() or config.implementation in ("blockwise", "xla"):
        return
    target, missing = choice.target_of("cuda", config), nvrtc.unavailable()
    if missing and config.implementation != "cudnn":
        raise RuntimeError(
            f"Process {jax.process_index()} cannot compile jax_attn's kernels, and with several processes none may "
            f"fall back alone. {missing} Or pass `implementation='blockwise'` in all of them."
        )
    facts = {
        "jax_attn's source": hosts.source_digest()[:16],
        "JAX_ATTN_VERIFY": str(int(verdicts.is_enabled())),
        "cuDNN's version": str(jax_primitives.version()),
    }
    facts |= {} if missing else {"NVRTC's version": nvrtc.version_text()}
    facts |= {} if config.arch else {"the GPU": f"sm_{target.capability} with {target.multiprocessors} multiprocessors"}
    if config.winners and not config.arch:
        facts["the kind of GPU, which the tuning file goes by,"] = target.device_kind
    hosts.require_alike(facts)


def shares_winners() -> bool:
    return hosts.are_several() and jax.default_backend() == "gpu"


def winners() -> tuple[Winner, ...]:
    """Reads the tuning file. Processes with GPUs all use that of the first to ask, since their files may differ."""
    own = tuning_file.load()
    return _agreed_winners(own) if shares_winners() else own


@functools.cache
def _agreed_winners(own: tuple[Winner, ...]) -> tuple[Winner, ...]:
    agreed = tuning_file.winners_in(hosts.agreed("the tuning file", tuning_file.text_of(own)))
    if set(agreed) != set(own):
        choice.warn_once(
            f"jax_attn ignores the tuning file of process {jax.process_index()}, which differs from the one that the "
            "job began with, so that all processes compile the same program. Copy one file to every host, and restart."
        )
    return agreed
