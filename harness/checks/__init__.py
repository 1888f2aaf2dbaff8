"""The bodies of the checks in suites/: what they send to a server, and how they judge its answers."""
