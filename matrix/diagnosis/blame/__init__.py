"""`matrix blame`: from a finding's two releases to the commit between them."""
