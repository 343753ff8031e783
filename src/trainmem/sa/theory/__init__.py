"""What the limit ODEs predict, and where that prediction does not hold."""
