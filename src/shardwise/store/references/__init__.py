"""Stores that are made of references to other files: those of kerchunk, and icechunk."""
