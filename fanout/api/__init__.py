"""What fanout can do, as Python calls. The command line is a client of this package."""
