"""Tells whether code that a task imports has changed since its export. Exports embed this text."""

import hashlib


def source_digest(source: str) -> str:
    """Blank lines, and comments on lines of their own, do not count."""
    lines = (line.rstrip() for line in source.splitlines() if line.strip()[:1] not in ("", "#"))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
