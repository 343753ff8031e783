"""Turn the calls that a live script makes into tapes."""
