"""Everything that knows a Redis key. Each change of state is one script in `lua/`."""
