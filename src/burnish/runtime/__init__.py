"""What training and inference both run on. It knows nothing of methods."""
