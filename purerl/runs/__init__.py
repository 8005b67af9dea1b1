"""The run folder, and everything that is made from one."""
