"""A server's life: starting it, talking to it, noticing its faults, and clearing up after it."""
