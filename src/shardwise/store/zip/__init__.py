"""Zip files, read in place from any store."""
