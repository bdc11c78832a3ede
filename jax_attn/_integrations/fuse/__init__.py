"""`fuse`, which finds hand-written attention in a jaxpr. docs/internals/fuse.md describes the steps."""
