"""Calling the user's model as its own library does, and reading its answers.

Every error that genbound counts comes from `evaluation.evaluate`, which calls the model itself.

- `opening` turns a file or an object into a `UserModel` (`model`), of one of the `kinds/`. A new
  kind of model is a file there, and a line in `open_model`.
- `predictor` fits a sample's rows to the model, and settles which class each output stands for.
  `categories` gives a table's columns the values that the model was fitted on.
- `evaluation` makes the pass over a sample, and `scores` checks a score against the labels.
- `torch/` has weights' files, the built-in networks, fixed features and pretrained backbones, whose
  features `feature_store` keeps.
"""
