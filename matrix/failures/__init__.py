"""Pure functions: an ending and a log in; a status and a signature out."""
