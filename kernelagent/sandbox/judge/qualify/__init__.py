"""Can verdicts on this task be trusted, and on which inputs?"""
