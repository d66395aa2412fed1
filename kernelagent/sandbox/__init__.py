"""Candidate in, verdict out."""
