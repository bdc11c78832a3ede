"""Ways to run other libraries' attention on this library's kernels, without editing their code."""
