"""The steps from arrays, tuples, Datasets and loaders to `Data`."""
