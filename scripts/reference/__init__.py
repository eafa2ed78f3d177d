"""The parts of docs/reference that come from the code. `make docs` rewrites them."""
