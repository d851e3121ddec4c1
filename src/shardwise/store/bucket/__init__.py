"""Buckets on S3 and GCS, through obstore."""
