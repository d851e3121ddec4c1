"""The helper process that reaches buckets for a forked child."""
