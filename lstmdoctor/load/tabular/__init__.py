"""The steps from a table as people save it to windows of numbers."""
