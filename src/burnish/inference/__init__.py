"""What is done with a model after training: evaluating it, chatting with it and exporting it."""
