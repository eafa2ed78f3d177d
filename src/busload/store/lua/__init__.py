"""The Lua scripts. `shared.lua` holds the key schema, and is prepended to each of the others."""
