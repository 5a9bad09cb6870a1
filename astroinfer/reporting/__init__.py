"""Presentation of results: text, plots, LaTeX tables and HTML reports."""
