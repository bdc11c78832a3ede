import jax
import pytest

from jax_attn._tools.bench import timing
from jax_attn._tools.tuner import trials


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """An empty place for the tuning file, and few samples."""
    monkeypatch.setenv("JAX_ATTN_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(trials, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
    yield tmp_path / "tuning.json"
    jax.clear_caches()


@pytest.fixture
def fastest(monkeypatch):
    """Takes a test of an attempt. Those that pass it are given the least time, and the others all the same."""
    measure = trials._measure

    def prefer(is_fastest):
        def rigged(use, attempts, device):
            measure(use, attempts, device)
            for attempt in attempts:
                attempt.seconds = attempt.seconds and (1 if is_fastest(attempt) else 2)

        monkeypatch.setattr(trials, "_measure", rigged)

    return prefer
