"""What keeps a pickle valid when the library's files move: public paths, and versioned records."""

import inspect
import pickle
from collections.abc import Mapping
from typing import Any

from .schema import type_hints

#: Of the records that ops, graphs and models pickle as. If one of them changes its keys or its
#: meaning, count this up and convert the old record in `graph.migrate`.
VERSION = 1
VERSION_KEY = "__version__"

OLD_PICKLE = "An earlier release of pallas-ops wrote this pickle; open it with graph.migrate.load."


def publish(namespace: Mapping[str, Any]) -> None:
    """Makes the classes in a package's `__all__` report that package as their `__module__`."""
    for name in namespace["__all__"]:
        cls = namespace[name]
        if isinstance(cls, type) and cls.__module__.startswith("graph."):
            annotations = inspect.get_annotations(cls)
            # A string is resolved in `__module__`, which is about to lack the names in it.
            if any(isinstance(annotation, str) for annotation in annotations.values()):
                hints = type_hints(cls)
                cls.__annotations__ = {field: hints[field] for field in annotations}
            cls.__module__ = namespace["__name__"]


def public(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A record of the attributes that aren't private."""
    return {VERSION_KEY: VERSION} | {k: v for k, v in attributes.items() if not k.startswith("_")}


def checked(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record without its version, if that is this release's."""
    fields = dict(record)
    version = fields.pop(VERSION_KEY, 0)
    if version < VERSION:
        raise pickle.UnpicklingError(OLD_PICKLE)
    if version > VERSION:
        raise pickle.UnpicklingError("A later release of pallas-ops wrote this pickle; upgrade.")
    return fields
