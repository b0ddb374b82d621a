"""What every result shares: its storage, its page, and the writers of that page.

A `Result` (`result.py`) goes to and from versioned JSON, and describes itself as a `Page`
(`page.py`) of plain text, tables and figures. `terminal.py`, `writers.py` and `figures.py` draw any
page, and `numbers.py` rounds so that a printed claim stays true. `verification.py` is the result
that `verify` gives for every kind.
"""
