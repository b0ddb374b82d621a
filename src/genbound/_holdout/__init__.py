"""Bounds from rows that no choice has seen, and the rules that make them a gate for a release.

Every source of answers becomes `Outcomes`: each row's label beside its answer. Nearly every metric
is the mean of a bounded value over some of those rows, so one inequality serves it. What is
claimed, and each claim's share of δ, is fixed before any row is read.

`holdout` is the call. `gate` reads the metrics and rules, shares δ and chooses a threshold, and
`metrics` defines each metric. `sources` opens the data and its columns. `answers` reads those
columns, or has `models` run a model, and refuses what seems misread. `design` settles how the rows
were sampled and labelled, `bounds` picks the inequality, and `result` holds what is said. `plan`
and `draw` work out how many rows to label and which, and `record` stores a call for `verify`.
"""
