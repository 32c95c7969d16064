"""Which machines a job may use: hostfiles, ranges and filters."""
