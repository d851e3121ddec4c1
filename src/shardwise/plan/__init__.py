"""Pure functions from selections to chunks, and from chunks to requests."""
