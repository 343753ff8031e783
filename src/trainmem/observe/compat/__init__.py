"""The names of Python and of torch that are private, or that change between versions."""
