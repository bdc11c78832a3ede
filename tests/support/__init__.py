"""Code that the tests share: references, input generators, the PTX simulator and the stand-in CUDA driver."""
