"""The shapes and dtypes of an op's results, derived from its body."""
