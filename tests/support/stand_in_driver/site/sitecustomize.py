"""Python runs this as it starts, so the stand-ins are in place before JAX can load a real library of the same name."""

from support.stand_in_driver import start

start.initialize()
