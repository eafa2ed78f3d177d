"""File jobs: a file of many requests, run and resumed as a whole."""
