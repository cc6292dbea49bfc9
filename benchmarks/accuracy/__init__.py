"""How often the diagnoses are right, on really trained models. Run `python -m benchmarks.accuracy --help`."""
