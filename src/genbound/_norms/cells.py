"""Clearing whole cells of frequencies at once, where the gain is well below its peak."""

import torch
from torch import Tensor

from genbound._norms.gram import batch_entries, factor_below
from genbound._norms.symbol import Frequencies, Symbol, half_grid

CELLS_PER_DEGREE = 8
LEAST_POINTS_PER_DEGREE = 14
CORNER_LEVEL = 0.92
"""Below 1 − 2·(2π/8)²/16 / cos⁴(π/28): by Bernstein's inequality, the most a cell can bulge."""
LEAST_SIZE = 32
"""Smaller matrices are tested faster than they are ruled out."""


def in_low_cells(symbol: Symbol, group: int, grid: Frequencies, level: float) -> Tensor:
    """Which frequencies of a torus need no test, provided all its others clear `level`."""
    settled = torch.zeros_like(grid.numerators[:, 0], dtype=torch.bool)
    fine = all(
        period // 2 >= LEAST_POINTS_PER_DEGREE * degree
        for period, degree in zip(grid.periods, symbol.degrees, strict=True)
    )
    if not fine or symbol.size < LEAST_SIZE or len(settled) == 1:
        return settled

    down, across = (max(1, CELLS_PER_DEGREE * degree) for degree in symbol.degrees)
    corners = half_grid((down, across), (0, 0), settled.device)
    low = CORNER_LEVEL * level - symbol.error
    passed = symbol.ceilings(corners)[group] <= low
    batch = max(1, batch_entries(settled.device) // symbol.size**2)
    doubtful = (~passed).nonzero()[:, 0]
    for start in range(0, len(doubtful), batch):
        rows = doubtful[start : start + batch]
        passed[rows] = factor_below(symbol.matrices(group, corners.at(rows)), low)[1]

    cells = settled.new_zeros(down, across)
    first, second = corners.numerators.T // 2
    cells[first, second] = cells[-first, -second] = passed
    for dim in (0, 1):
        cells = cells & cells.roll(-1, dim)
    first, second = grid.numerators.T
    return cells[first * down // grid.periods[0], second * across // grid.periods[1]]
