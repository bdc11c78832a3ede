"""The IR of what kernels compute at each score, with its interval bounds, derivatives and lowering."""
