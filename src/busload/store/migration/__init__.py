"""`busload migrate`, and all that is known of the formats 1 and 2. `upgrade.migrate` is the way in."""

# A store with no format marker is an old one if it has any of these.
OLD_KEYS = ("busload:later-models", "busload:defaults", "busload:default-ranks", "busload:tenant-numbers")
