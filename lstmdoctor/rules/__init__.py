"""Numbers to findings. Thresholds and wording; no I/O, and no torch, so that `explain` starts fast."""
