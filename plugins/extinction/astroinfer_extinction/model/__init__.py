"""The extinction model: data preparation, profiles, priors and likelihood."""
