"""Sharded Zarr arrays on S3, GCS, HTTP and local disk."""
