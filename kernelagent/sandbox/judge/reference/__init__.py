"""What is the right answer, and under which weights?"""
