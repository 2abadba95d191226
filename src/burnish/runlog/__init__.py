"""Metrics, logs and the run's folder."""
