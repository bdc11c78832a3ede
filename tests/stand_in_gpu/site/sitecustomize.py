"""Python runs this as it starts, so the stand-ins are in place before JAX can load a real library of the same name."""

from stand_in_gpu import start

start.initialize()
