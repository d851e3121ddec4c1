"""From values to stored objects."""
