"""Launching a job and seeing it through: links to the nodes, the controller, state and verdict."""
