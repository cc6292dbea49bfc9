"""Modules and batches to numbers. Knows torch, gives no verdicts."""
