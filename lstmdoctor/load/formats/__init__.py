"""One reader per file format, and the steps that put what they read in PyTorch's terms."""
