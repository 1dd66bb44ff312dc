"""Each op's schema, on the function that checks its arguments and allocates its outputs.

That function is the op's fake implementation, and the first step of its real ones.
"""
