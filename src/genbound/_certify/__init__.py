"""`certify`: train a predictor together with a bound on its error, and `verify` that bound.

Both build the same `Job` from a recipe and the rows. Each method is a subclass of `Job`. It first
learns, which adds files to the job, and then works out the bound from the rows and those files
alone. `certify` does both steps and `verify` repeats the second, so the two cannot disagree.

- opening.py: from the user's arguments to a job, or to a refusal.
- recipe.py, rows.py: what is fixed in advance, the split, and how the rows become numbers.
- job.py, methods/: the starting network, the counting of errors, and each way to a bound.
- modules.py, fit.py, gaussian.py: the user's own module, training function and posterior.
- certify.py issues a certificate. proving.py has the claims that follow from a job, and `verify`.
- certificate.py, predicting.py: what is stored and shown, and the stored predictor.
"""
