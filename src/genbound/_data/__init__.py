"""Data as its user holds it, read whole and in a fixed order, or refused with the cause.

`sample.py` is the way in. `open_sample` gives a `Sample`: examples and labels, in chunks.
`table_of` gives a `Table`: named columns, as in a file of predictions. `open_groups` says which
group each row is in.

- `rows.py` has `Sample`, and the forms that rows take in memory.
- `tables.py` has `Table`, for frames, JSON and Parquet. `delimited.py` finds the header and the
  column types of a CSV file or a sheet.
- `files.py` reads text, sheets, .npz and IDX files and folders, and `loaders.py` reads PyTorch's
  Datasets and DataLoaders.
- `labels.py` reads a column as text and fits labels to a model's outputs. `examples.py` fits
  examples to the model's inputs.
- `checks.py` refuses rows that are not independent, by the tests in `evidence.py`.
- `digests.py` hashes rows and models. Stored records hold these hashes, so the types that a
  reader gives to a file's columns must not change.
"""
