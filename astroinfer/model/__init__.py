"""What a model states: parameters, priors, likelihood and structure."""
