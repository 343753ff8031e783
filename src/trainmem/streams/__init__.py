"""Memory in a logged sequence."""
