"""Profiles of dense ReLU networks, computed with numpy alone."""

import numpy as np

from genbound.theory import LayerNorms, Profile, dense_graph


def margins_of(logits, y):
    if logits.shape[1] == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    own = np.arange(logits.shape[1]) == y[:, None]
    return logits[own] - np.where(own, -np.inf, logits).max(1)


def forward(weights, biases, x):
    for i, weight in enumerate(weights):
        x = (np.maximum(x, 0) if i else x) @ weight.T + (biases[i] if biases else 0)
    return x


def dense_profile(weights, biases, x, y):
    """`biases` is a list, or None for a network without any."""
    norms = []
    for i, weight in enumerate(weights):
        bias = biases[i] if biases else np.zeros(len(weight))
        rows = augmented = np.column_stack([weight, bias])
        if biases and i < len(weights) - 1:
            augmented = np.vstack([rows, np.eye(rows.shape[1])[-1]])
        norms.append(
            LayerNorms(
                spectral=np.linalg.norm(weight, 2),
                bias=np.linalg.norm(bias),
                frobenius=np.linalg.norm(weight),
                augmented=np.linalg.norm(augmented, 2),
                distance=np.linalg.norm(rows),
                row_distance=np.linalg.norm(rows, axis=1).sum(),
            )
        )
    graph = dense_graph([x.shape[1], *map(len, weights)], bias=bool(biases))
    head = np.linalg.norm(rows[1] - rows[0]) if len(rows) == 2 else None
    margins = margins_of(forward(weights, biases, x), y)
    return Profile(graph, tuple(norms), margins, np.linalg.norm(x, axis=1), head)


def plain_profile(graph, norm=1.0, margins=(0.5,) * 100, input_norm=1.0, bias=0.0):
    """Any graph, with all its layers of rank one and of the same norm."""
    margins = np.asarray(margins, dtype=np.float64)
    both = float(np.hypot(norm, bias))
    norms = (LayerNorms(norm, bias, norm, both, both, both),) * len(graph.layers)
    return Profile(graph, norms, margins, np.full(len(margins), input_norm))
