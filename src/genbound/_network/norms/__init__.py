"""Operator norms of single layers: a proven upper bound, and a lower one that a vector reaches.

`dense` is for matrices. `convolution` is for convolutions, and takes its first upper bound from
`torus`. Proofs: docs/theory/norms.md.
"""
