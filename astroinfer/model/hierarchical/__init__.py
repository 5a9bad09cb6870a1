"""Hierarchical models: latent variables, quadrature, selection, normalisers and interim priors."""
