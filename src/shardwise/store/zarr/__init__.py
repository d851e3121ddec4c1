"""The stores of zarr-python. Only imported once a user has passed one."""
