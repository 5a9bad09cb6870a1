"""Model comparison and model checking."""
