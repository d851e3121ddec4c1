"""The store contract, its backends, and which one a URL names. Retries are left to `traffic`."""
