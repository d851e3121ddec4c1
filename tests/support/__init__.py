"""Servers and helpers that tests share. See tests/conftest.py."""
