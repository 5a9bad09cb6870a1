"""The radial-velocity model: orbits, noise, priors, likelihood and transforms."""
