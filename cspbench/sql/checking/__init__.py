"""Checks a query against a schema without running it, and repairs its names and values."""
