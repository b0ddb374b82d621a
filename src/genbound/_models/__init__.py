"""Calling the user's model as its own library does."""
