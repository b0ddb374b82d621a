"""Every bound on a model that is already trained.

`data.py` opens and checks the samples. `subject.py` runs the model on them, and reads its graph
where it has one. `frozen.py` and `cutting.py` set apart a front that training did not change, whose
outputs then count as data. `theorems.py` applies each theorem and shares δ among them. Three need
more than norms and margins: `sharpness.py`, `head.py` with `head_search.py`, and `disagreement.py`.
`analyze.py` makes the report, and `tracker.py` calls it during training.

`operator_norms.py`, `vc.py` and `demo.py` are smaller entry points. `result.py` is what is stored.
`page.py`, `advice.py`, `figures.py` and `comparison.py` show it, without importing torch.
"""
