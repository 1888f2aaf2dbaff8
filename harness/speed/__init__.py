"""Benchmarks, counters, and the comparison of two builds."""
