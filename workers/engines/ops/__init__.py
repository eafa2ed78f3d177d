"""The operators that models are written over. `interface` defines them, and each device implements them."""
