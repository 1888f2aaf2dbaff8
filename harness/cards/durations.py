"""How long each case held its cards when it last passed, kept in the user's cache."""

import contextlib
from collections.abc import Mapping

from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from harness.engines.engine import Engine
from harness.files import cache_folder, write_atomically
from harness.matrix.case import Case

_SECONDS_BY_ID = TypeAdapter(dict[str, NonNegativeFloat])


class Durations:
    """They only order and price the work, so a cache that cannot be read or written is no error."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._path = (
            cache_folder() / "durations" / f"{engine.platform.name}-{engine.platform.chip or 'any'}.json"
        )
        self.recorded = self._read()

    def seconds(self, case: Case) -> float:
        return self.recorded.get(case.id) or self._engine.estimate_seconds(case)

    def record(self, seconds_by_id: Mapping[str, float]) -> None:
        self.recorded = self._read() | dict(seconds_by_id)
        with contextlib.suppress(OSError):
            write_atomically(self._path, _SECONDS_BY_ID.dump_json(self.recorded, indent=1).decode())

    def _read(self) -> dict[str, float]:
        try:
            return _SECONDS_BY_ID.validate_json(self._path.read_bytes())
        except (OSError, ValidationError):
            return {}
