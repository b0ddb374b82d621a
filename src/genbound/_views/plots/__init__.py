"""The figures: each function turns records into a `Plot`, or none if they hold no data for it."""
