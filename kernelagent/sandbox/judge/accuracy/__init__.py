"""Is one output near enough to the truth?"""
