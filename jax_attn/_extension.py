"""The compiled extension. The package imports this module first, since it may change where the others come from."""

import filecmp
import importlib.metadata
import importlib.util
import logging
import sys
from pathlib import Path

import jaxlib


def _step_aside_for_the_installed_copy() -> None:
    """Python started in a checkout finds the source folder first, and that has no extension and no CUDA sources."""
    source = Path(__file__).parent
    folders = (Path(str(found.locate_file("jax_attn"))) for found in importlib.metadata.distributions(name="jax-attn"))
    installed = next((folder for folder in folders if any(folder.glob("_native.*"))), None)
    if installed is None:
        raise ImportError(
            f"jax_attn was imported from {source}, which has no compiled extension, and it is not installed for "
            f"{sys.executable}. In the checkout, run `pip install .`, or `pip install -e .` to work on it."
        )
    sys.modules["jax_attn"].__path__ = [str(installed)]
    files = [file.relative_to(source) for file in source.rglob("*.py")]
    _, changed, added = filecmp.cmpfiles(source, installed, files, shallow=False)
    if changed or added:
        logging.getLogger("jax_attn").warning(
            "jax_attn runs from %s, which differs from this checkout (in %s). "
            "To run the checkout's code, run `pip install .` again, or `pip install -e .`.",
            installed,
            (changed + added)[0],
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())


if importlib.util.find_spec("jax_attn._native") is None:
    _step_aside_for_the_installed_copy()
native = importlib.import_module("jax_attn._native")

# An older jaxlib would refuse our handlers only at the first JAX operation, and without naming them.
if _release(jaxlib.__version__) < _release(native.jaxlib_version):
    raise ImportError(
        f"jax_attn was built against jaxlib {native.jaxlib_version}, but {jaxlib.__version__} is installed. "
        f"Run `pip install 'jax>={native.jaxlib_version}'`, or reinstall jax_attn so that it is built again."
    )
