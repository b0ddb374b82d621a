"""One file for each kind of model. Each imports its library only when such a model is met."""
