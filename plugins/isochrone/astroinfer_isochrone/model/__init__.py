"""The stellar models, data preparation, priors and the cluster likelihood."""
