"""Requests and responses: ranges, conditions, access and streaming."""
