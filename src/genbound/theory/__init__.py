"""The theorems, as functions from plain numbers and records to numbers. None needs torch.

Every inequality in genbound is here, with its claim, its source and an example beside the code. Its
proof is in docs/theory/. A theorem reads no file and runs no model, and it rounds outward.

| Files | Hold |
|---|---|
| `_guarantee` | `Guarantee`, the one type of claim, and `Ledger`, which shares out δ |
| `_binomial`, `_means` | Bounds on a rate and on a mean, which most others are built on |
| `_metrics` | F1, AUC, gaps, thresholds, and bounds from few labels |
| `_pac_bayes` | PAC-Bayes and compression inequalities, among them those behind `certify` |
| `_holdout`, `_sharpness` | Bounds whose terms `analyze` gets by running a model |
| `_vc`, `_norm_bounds` | Bounds from a network's `Profile`, which are listed in `BOUNDS` |
| `_profile`, `_complexity` | What those bounds share |
"""

import lazy_loader

# The names in __init__.pyi are imported on first use, because `holdout` needs few of them and scipy
# is slow to load.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
