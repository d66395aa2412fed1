"""The code inside an export. kernelagent only reads it as text, so it may import torch, and nothing else of note.

What it imports from kernelagent is copied in with it, into one namespace.
"""
