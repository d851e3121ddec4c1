"""The store contract, its backends, and URL to store. Nothing here retries."""
