"""NumPyro models as posteriors: their sites, coordinates, priors and observations."""
