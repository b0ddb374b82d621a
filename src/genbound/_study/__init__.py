"""Complexity measures of one network, and studies that rank them over many networks.

A measure compares networks and bounds nothing. `measures.py` has the formulas, `quantities.py` what
they are made of, and `probes.py` reads those from a graph or from a plain module.

A study's file is parsed in `settings.py`, and `runs.py` lists its runs. `tasks.py` says what a
worker does with one, `study.py` and `cluster.py` hand them out, and `store.py` keeps each finished
run. `statistics.py` scores the measures. `result.py` is what is stored, and `page.py` and
`figures.py` show it.
"""
