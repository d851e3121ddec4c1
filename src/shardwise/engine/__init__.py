"""`StoredArray`, the internal API: values and encoded chunks, in and out."""
