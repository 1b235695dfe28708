"""The searches: run the cells that the algorithms ask for, and write up what they find."""
