"""How fast is a correct candidate, and what must it beat?"""
