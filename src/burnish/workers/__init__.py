"""Runs any function of a user's, with a time limit: in a `Pool` of processes, or in this one."""
