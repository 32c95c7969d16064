"""Distributed tests: the `distributed` decorator and the pytest plugin."""
