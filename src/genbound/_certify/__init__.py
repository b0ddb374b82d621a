"""Certificates: six ways to train a predictor together with a bound, and to check one."""
