"""Pure: an exit code, a signal and a log in; a status and a signature out."""
