import pytest

from jax_attn._backends.cuda import gpus


@pytest.fixture
def small_gpu(monkeypatch):
    """Two multiprocessors and a tiny L2 cache, so that small inputs are divided as large ones are on real cards."""
    for capability, gpu in gpus._GPUS.items():
        monkeypatch.setitem(gpus._GPUS, capability, gpu._replace(multiprocessors=2, l2_bytes=1 << 19))
