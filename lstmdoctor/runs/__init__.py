"""Training runs: watches one as it goes, and diagnoses one from its log and checkpoints."""
