"""From a model and its data to a profile, and from there to a report."""
