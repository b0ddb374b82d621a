"""Data as its user holds it, read whole and in a fixed order, or refused with the cause.

`sample.py` is the way in. `open_sample` gives a `Sample` (`rows.py`): examples and labels, in
chunks. `table_of` gives a `Table` (`tables.py`): named columns, as in a file of predictions.

- Readers: `delimited.py` splits text files and workbooks, and `cells.py` types their columns.
  The others are `records.py` (JSON and Parquet), `arrays.py` (in memory, .npz and IDX),
  `folders.py` (images) and `loaders.py` (PyTorch's).
- `labels.py` fits labels to a model's outputs, and `shaping.py` fits examples to its inputs.
  `examples.py` uses both to give batches of numbers.
- `checks.py` looks for signs that rows are not independent, by the tests in `evidence.py`.
  `groups.py` says which group a row is in.
- `digests.py` hashes rows and models. Stored records hold these hashes, so the types that a
  reader gives to a file's columns must not change.
"""
