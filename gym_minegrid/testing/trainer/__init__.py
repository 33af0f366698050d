"""Checks a whole trainer from outside its code."""
