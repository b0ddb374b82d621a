"""`certify`: train a predictor together with a bound on its error, and `verify` that bound.

Both build the same `CertifyJob` (job.py) from a recipe and the rows. A method (methods/) first
learns, which adds files to the job, and then works out the bound from the rows and those files
alone. `certify` does both steps and `verify` repeats the second, so the two cannot disagree.

- certify.py, opening.py, sources.py: from the user's arguments to a job, or to a refusal.
- split.py, encoding.py: which rows learn and which certify, and how a raw table becomes numbers.
- fit.py, gaussian.py: the user's own training function, and the user's own posterior.
- modules.py, fitted.py: a copy of the user's model that has learned nothing.
- counting.py, predicting.py: a predictor's errors, and its answers on new rows.
- proving.py, recompute.py: the claims of a certificate, and their comparison with stored ones.
- certificate.py, recipe.py, names.py, folder.py, page.py: what is stored and shown.
- surrogates.py: certified predictors for the bounds of `analyze`.
"""
