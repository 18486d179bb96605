"""Every op kind, one module a family."""

# ruff: noqa: F403

__all__ = [
    name for name, kind in sorted(vars().items()) if isinstance(kind, type) and name[0] != "_"
]
