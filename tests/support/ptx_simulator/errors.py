class SimulatorError(Exception):
    """A kernel or its launch breaks a rule of PTX or CUDA, or uses something that the simulator does not model."""
