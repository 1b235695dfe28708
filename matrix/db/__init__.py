"""The results database: its schema, its only writer, and the ways to read it."""
