"""Buckets and model folders."""
