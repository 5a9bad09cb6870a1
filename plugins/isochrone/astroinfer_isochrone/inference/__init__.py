"""Importance sampling of stars, and mode search and sampling of clusters."""
