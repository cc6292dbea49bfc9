"""Findings to terminal text, plots, HTML and CI formats. No computing."""
