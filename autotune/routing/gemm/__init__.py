"""The matrix products."""
