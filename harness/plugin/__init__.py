"""The pytest plugin. It calls the stages of `harness.runner` from pytest's hooks, and holds no policy.

PYTEST_DONT_REWRITE: some commands import this package before pytest starts; it would warn of that.
"""

pytest_plugins = [
    f"harness.plugin.{name}" for name in ("session", "collection", "fixtures", "reports", "internals")
]
