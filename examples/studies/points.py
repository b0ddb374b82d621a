"""Write the data of capacity.toml: Gaussian points in 16 dimensions, with random labels.

Usage: python examples/studies/points.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for name, n in (("train", 8000), ("test", 1000)):
        x = random.standard_normal((n, 16), dtype=np.float32)
        np.savez(folder / f"{name}.npz", x=x, y=random.integers(2, size=n))
