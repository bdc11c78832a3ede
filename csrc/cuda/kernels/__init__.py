"""CUDA kernel sources. This file lets `importlib.resources` find them, in editable installs too."""
