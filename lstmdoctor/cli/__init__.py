"""Argument parsing and exit status. Commands import the pipeline late, to keep `--help` free of torch."""
