"""The one loop that every method runs on, with its optimiser, evaluation and checkpoints."""
