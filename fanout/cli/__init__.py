"""The commands, and all that they print. Nothing below this package prints or picks an exit status."""
