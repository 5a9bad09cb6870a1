"""Bayesian experimental design: selection of observations by expected information gain."""
