"""One version of a stored object: its index and its ranges. Local or remote is decided here."""
