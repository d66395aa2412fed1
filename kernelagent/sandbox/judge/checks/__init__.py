"""Is the candidate correct, and if not, why?"""
