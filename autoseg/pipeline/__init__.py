"""The verbs that the command line and the Python API share."""
