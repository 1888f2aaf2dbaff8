"""Pools, shards and their jobs, cases that span hosts, and the files that `init` writes."""
