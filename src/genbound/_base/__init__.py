"""Errors, checks, files and progress: what every other package needs."""
