"""Runs PTX on the CPU, and reports what would be a race, a fault or a hang on a GPU. See docs/simulator.md."""

from simulator.errors import SimulatorError
from simulator.launcher import BankConflicts, Report, launch
from simulator.tensor_map import encode_tensor_map

__all__ = ["BankConflicts", "Report", "SimulatorError", "encode_tensor_map", "launch"]
