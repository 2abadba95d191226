"""From files and data sets to numbered records. To add a file format, start at `readers.py`."""
