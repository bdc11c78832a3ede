"""The compiled extension, imported with a clear message for the two ways in which that goes wrong."""

from pathlib import Path

import jaxlib

try:
    import jax_attn._native as native
except ModuleNotFoundError as error:
    raise ImportError(
        f"jax_attn was imported from the source folder {Path(__file__).parent}, which has no compiled extension. "
        "If you installed the package, start Python outside this checkout, since the folder hides it. "
        "To work in the checkout, run `pip install -e .` there."
    ) from error


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())


# An older jaxlib would refuse our handlers only at the first JAX operation, and without naming them.
if _release(jaxlib.__version__) < _release(native.jaxlib_version):
    raise ImportError(
        f"jax_attn was built against jaxlib {native.jaxlib_version}, but {jaxlib.__version__} is installed. "
        f"Run `pip install 'jax>={native.jaxlib_version}'`, or reinstall jax_attn so that it is built again."
    )

__all__ = ["native"]
