"""Finds what several sets of settings share, so that it is written once."""

import json
from collections import Counter
from typing import Any


def shared_settings(settings: list[dict[str, Any]], *, agreeing: int | None = None) -> dict[str, Any]:
    """Return the keys that all the settings have, each with a value that ``agreeing`` of them have.

    By default all must agree. Fewer may, where a higher layer will hold the other values.
    """
    shared = {}
    for key in settings[0]:
        values = [each[key] for each in settings if key in each]
        objects = [value for value in values if isinstance(value, dict)]
        if len(objects) == len(settings):
            if (common := shared_settings(objects, agreeing=agreeing)) or not any(objects):
                shared[key] = common
        elif len(values) == len(settings) and not objects:
            usual, count = Counter(map(as_json, values)).most_common(1)[0]
            if count >= min(agreeing or len(settings), len(settings)):
                shared[key] = next(value for value in values if as_json(value) == usual)
    return shared


def without_shared(settings: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    rest: dict[str, Any] = {}
    for key, value in settings.items():
        if key in shared and isinstance(value, dict):
            rest |= without_empty({key: without_shared(value, shared[key])})
        elif key not in shared or as_json(value) != as_json(shared[key]):
            rest[key] = value
    return rest


def as_json(value: Any) -> str:
    """Return text by which to compare values, since in Python 1 equals true."""
    return json.dumps(value, sort_keys=True)


def without_empty(sections: dict[str, Any]) -> dict[str, Any]:
    return {name: section for name, section in sections.items() if section}
