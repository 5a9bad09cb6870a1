"""The inference pipeline and its algorithms: one algorithm a file, behind the interface in `sampler`."""
