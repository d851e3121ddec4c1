"""The one interface to stored objects, on disk or behind a link."""
