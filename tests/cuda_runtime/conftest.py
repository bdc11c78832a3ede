import sys

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # JAX has CUDA on Linux alone.
