"""Operator norms of single layers: a proven upper bound, and a lower one that a vector reaches.

`dense` is for matrices. `convolution` chooses among three tools for a layer that `kernel`
describes: `torus` bounds it by its Fourier symbol, `banded` factorises the unrolled matrix where
that bound is loose, and `witness` finds the lower bound. Proofs: docs/theory/norms.md.
"""
