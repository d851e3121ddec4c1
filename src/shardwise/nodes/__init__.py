"""Metadata documents in a store: finding, creating, changing and consolidating them."""
