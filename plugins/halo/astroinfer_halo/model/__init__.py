"""The halo model: density, selection function, quadrature, priors and likelihood."""
