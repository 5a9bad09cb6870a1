"""The result of a fit: its draws, diagnostics, summary and file."""
