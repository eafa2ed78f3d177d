"""`busload migrate`, and all that is known of earlier formats."""

# A store with no format marker is an old one if it has any of these, and otherwise empty.
OLD_KEYS = ("busload:later-models", "busload:defaults", "busload:default-ranks", "busload:tenant-numbers")
