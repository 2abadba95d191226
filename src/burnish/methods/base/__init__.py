"""What the kinds of method share."""
