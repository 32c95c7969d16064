"""What is sent to the nodes. Standard library only, Python 3.8, and nothing else of fanout."""
