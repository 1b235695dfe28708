"""Pure: a job and its locks in; cells and the keys of their attempts out."""
