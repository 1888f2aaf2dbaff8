"""Services on several hosts: a leader that runs the suites, and its followers."""
