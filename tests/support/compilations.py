"""Tells which programs JAX makes."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """Yields a list that gains the name of each. Lowering counts, since the compilation cache would hide the rest."""
    names = []

    def record(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


@contextlib.contextmanager
def nothing_is_compiled():
    with compilations() as names:
        yield
    assert names == []
