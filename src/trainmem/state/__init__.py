"""The carriers of a training state: read, copy, compare and restore them."""
