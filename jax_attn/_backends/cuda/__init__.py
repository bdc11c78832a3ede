"""The CUDA implementations: tiles, NVRTC, launch plans."""
