"""The process that purerl shares with its user, and the operating system."""
