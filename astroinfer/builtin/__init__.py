"""The models that need no plugin, and users' own model files. They use the same hooks as a plugin."""
