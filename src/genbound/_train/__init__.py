"""Training, for networks whose bounds are small or whose answers are provably robust.

Nothing here proves anything. The losses use quick estimates of the norms, and `analyze` or
`holdout` then proves a bound from the saved weights alone.

`loop` is the one training loop, which `certify` and studies run too. `recipe` turns named settings
into a model and a loss, and `train` is the command around it, with its `result`. The losses also
serve users' own loops: `regularizers`, `bound_loss` and `robust`. They read a model's present
layers through `LiveNetwork` in `regularizers`.
"""
