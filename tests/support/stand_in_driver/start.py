"""Loads the stand-ins into this process, under the names by which the plugin and the launcher will ask for them."""

from support.stand_in_driver import Machine, libraries
from support.stand_in_driver.companions import Cudnn, Nvml, Runtime
from support.stand_in_driver.nccl import Nccl
from support.stand_in_driver.whole_driver import WholeDriver

driver: WholeDriver | None = None


def initialize():
    global driver
    driver = WholeDriver(Machine.of_this_process())
    libraries.forwarding(libraries.functions_of(driver), driver.dispatch, "libcuda.so.1")
    for soname, library in [
        ("libcudart.so.13", Runtime(driver)),
        ("libnvidia-ml.so.1", Nvml(driver.machine.driver)),
        ("libcudnn.so.9", Cudnn()),
        ("libnccl.so.2", Nccl()),
    ]:
        libraries.forwarding(libraries.functions_of(library), _answered_by(library), soname)


def _answered_by(library):
    return lambda function, arguments: libraries.call(getattr(library, function), arguments) or 0
