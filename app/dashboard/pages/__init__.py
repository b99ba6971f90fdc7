"""The dashboard's routes, one file a page."""
