"""The Flax modules. `linen_*` and `nnx_*` hold parameters and state; the other files, which both use, do the work."""
