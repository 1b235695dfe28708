"""Joins the pure search to the lab: runs what it asks for, and writes up what it finds."""
