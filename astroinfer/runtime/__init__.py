"""The numerical runtime: JAX settings, compile caches, executors, checkpoints and progress."""
