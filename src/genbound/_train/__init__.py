"""Training, for networks whose bounds are small or whose answers are provably robust.

Nothing here proves anything. The losses use quick estimates of the norms, and `analyze` or
`holdout` then proves a bound from the saved weights alone.

`loop` is the one training loop, which `certify` and studies run too. `train` turns named settings
into a model and a loss, and is the command, with its `result`. `regularizers` and `losses` also
serve users' own loops. They read a model's present layers through `LiveNetwork`.
"""
