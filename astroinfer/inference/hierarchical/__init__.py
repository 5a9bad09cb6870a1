"""Hierarchical models: quadrature selection, selection normalisers and per-object results."""
