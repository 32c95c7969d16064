"""Running a function on every rank, and bringing home what it returns or raises."""
