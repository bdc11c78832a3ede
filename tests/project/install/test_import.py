"""Importing the package from a checkout, or with the wrong jaxlib."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jaxlib
import pytest

from jax_attn._extension import native

pytestmark = pytest.mark.sweep


def python(code, folder, *paths):
    """With `paths` as the only places beside `folder` and the standard library, and so no editable install."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.fixture
def checkout(tmp_path):
    source = Path(__file__).parents[3] / "jax_attn"
    shutil.copytree(source, tmp_path / "checkout/jax_attn", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "checkout"


@pytest.fixture
def dependencies(tmp_path):
    """Everything that is installed beside JAX, but for this package."""
    (tmp_path / "dependencies").mkdir()
    for entry in Path(jaxlib.__file__).parents[1].iterdir():
        if "jax_attn" not in entry.name:
            (tmp_path / "dependencies" / entry.name).symlink_to(entry)
    return tmp_path / "dependencies"


@pytest.fixture
def installed(checkout, tmp_path):
    shutil.copytree(checkout, tmp_path / "installed")
    shutil.copy(native.__file__, tmp_path / "installed/jax_attn")
    (tmp_path / "installed/jax_attn-0.1.dist-info").mkdir()
    (tmp_path / "installed/jax_attn-0.1.dist-info/METADATA").write_text("Name: jax-attn\nVersion: 0.1\n")
    return tmp_path / "installed"


def test_a_checkout_that_is_not_installed_says_so(checkout, dependencies):
    assert "no compiled extension" in python("import jax_attn", checkout, dependencies).stderr


def test_a_checkout_runs_the_installed_copy_and_warns_if_they_differ(checkout, installed, dependencies):
    code = "import jax_attn; print(jax_attn.explain.__code__.co_filename)"
    same = python(code, checkout, installed, dependencies)
    assert same.stdout.startswith(str(installed)) and "differs" not in same.stderr
    (checkout / "jax_attn/_api/alibi.py").write_text("")
    assert "differs from this checkout (in _api/alibi.py)" in python(code, checkout, installed, dependencies).stderr


def test_a_jaxlib_older_than_the_builds_is_refused_with_the_remedy(installed, dependencies):
    ended = python("import jaxlib; jaxlib.__version__ = '0.9.0'; import jax_attn", installed, dependencies)
    assert f"pip install 'jax>={native.jaxlib_version}'" in ended.stderr
