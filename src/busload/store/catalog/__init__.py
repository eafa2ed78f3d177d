"""The catalog of names: models with their versions, aliases, and each kind's default.

An entry outlives its workers, so requests queue while none runs. The scripts know nothing of it but its
generation, by which they refuse a caller whose copy is stale.
"""
