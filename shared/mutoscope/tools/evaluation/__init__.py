"""Scores built-in weights by what their videos show."""
