"""Complexity measures: numbers that compare networks and promise nothing."""
