"""Between arrays and a store: the link estimate, the limit, retries, hedges and batching."""
