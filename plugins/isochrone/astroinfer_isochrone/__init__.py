"""Ages, masses and distances of stars and clusters, from stellar models."""
