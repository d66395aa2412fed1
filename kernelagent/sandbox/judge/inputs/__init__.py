"""On which inputs, and at which sizes, is a candidate checked?"""
