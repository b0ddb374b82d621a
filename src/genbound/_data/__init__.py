"""Data as its user holds it, read whole and in a fixed order, or refused with the cause.

`sample.py` is the way in. `open_sample` gives a `Sample` (`source.py`): examples and labels, in
chunks. `table_of` gives a `Table` (`tables.py`): named columns, as in a file of predictions.

- Readers: `delimited.py` splits text files and workbooks, and `cells.py` types their columns.
  The others are `json_records.py`, `parquet.py`, `binary.py` (.npz and IDX), `folders.py` (images),
  `arrays.py` (data in memory) and `loaders.py` (PyTorch's).
- `rows.py` and `labels.py` say what rows and labels are.
- `classes.py`, `shaping.py` and `examples.py` fit a sample to a model's outputs and inputs.
- `checks.py` looks for signs that rows are not independent, by the tests in `evidence.py`.
  `groups.py` says which group a row is in.
- `digests.py` hashes rows and models. Stored records hold these hashes, so the types that a
  reader gives to a file's columns must not change.
"""
