"""Turns what a profile recorded into a table, a trace and a picture of the routing."""
