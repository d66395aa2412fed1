"""Offline rounds: the requests go out as files, and the replies come back as files."""
