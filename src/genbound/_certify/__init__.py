"""Training a model together with a bound on its error."""
