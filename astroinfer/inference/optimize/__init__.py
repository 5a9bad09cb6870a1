"""Optimisers: mode searches, point estimates and variational fits."""
