"""What runs inside a rank that calls a function for the head. It is sent along with cloudpickle.

It needs Python 3.8, and imports nothing else of ours.
"""
