"""The search: ask, judge, tune, and ask again. loop.py has it on one screen."""
