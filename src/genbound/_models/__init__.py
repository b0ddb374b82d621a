"""Calling the user's model as its own library does, and reading its answers.

Every error that genbound counts comes from `evaluation.evaluate`, which calls the model itself.

- `opening` turns a file or an object into a `UserModel` (`model`). A new kind of model is a class
  there, and a line in `open_model`. The larger kinds are `estimator`, `onnx_model` and
  `torch/module`.
- `predictor` fits a sample's rows to the model, and settles which class each output stands for.
- `evaluation` makes the pass over a sample. `answers` holds its result, and the checks on that.
- `torch/` also has weights' files, the built-in networks, fixed features and pretrained backbones.
"""
