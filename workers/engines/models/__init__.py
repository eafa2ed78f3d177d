"""One file for each family of models, written over `Ops`."""
