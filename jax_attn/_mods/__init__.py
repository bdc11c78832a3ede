"""The compiler of `score_mod` and `mask_mod`: `tracing/` turns one into a program, and `program/` transforms that."""
