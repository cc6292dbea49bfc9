"""Training logs, in whatever form, as curves. Nothing here imports torch."""
