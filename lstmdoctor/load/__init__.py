"""Files to weights, runnable modules, batches and logs. Knows formats, no thresholds."""
