"""Byte pipes to one command on one node."""
