"""The clients and file jobs."""
