"""Plugin hooks, discovery and installation."""
