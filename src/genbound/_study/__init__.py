"""Complexity measures of one network, and studies that rank them over many networks.

A measure compares networks and bounds nothing. `measures.py` has the formulas, and `quantities.py`
computes what they are made of, from a graph or from a plain module.

`settings.py` parses a study's file, and `runs.py` lists its tasks and says what a worker does with
each. `study.py` hands them to `workers.py`, stores each finished run, and has `statistics.py` score
the measures. `result.py` is what is stored, with its page and figures.
"""
