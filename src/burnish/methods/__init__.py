"""The training methods, and the advantages and losses that they share."""
