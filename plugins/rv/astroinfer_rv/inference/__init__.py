"""Period search, mode search, proposals and sequential Monte Carlo."""
