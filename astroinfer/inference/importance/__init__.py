"""Importance sampling, and the evidence estimators that build on it."""
