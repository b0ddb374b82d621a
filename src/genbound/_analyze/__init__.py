"""Every bound on a model that is already trained.

`evaluated.py` opens the samples, runs the model on them, and reads the model's graph if it has one.
`frozen.py` sets apart a front that training did not change, whose outputs then count as data.
`theorems.py` applies each theorem and shares δ among them. Three theorems need more than norms and
margins: `sharpness.py`, `head.py` with `head_search.py`, and `disagreement.py`. `analyze.py` makes
the report, once or during training.

`operator_norms.py` and `demo.py` are smaller entry points. `result.py` has what is stored, and
`page.py` and `figures.py` show it. These three do not import torch.
"""
