"""Runs PTX on the CPU, and reports what would be a race, a fault or a hang. See docs/internals/simulator.md."""

from support.ptx_simulator.errors import SimulatorError
from support.ptx_simulator.launcher import BankConflicts, Report, launch
from support.ptx_simulator.tensor_map import encode_tensor_map

__all__ = ["BankConflicts", "Report", "SimulatorError", "encode_tensor_map", "launch"]
