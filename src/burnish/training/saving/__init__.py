"""What a run writes to its folder, and how it goes on from there."""
