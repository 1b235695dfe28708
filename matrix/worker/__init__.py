"""What runs on a node: `execute(spec)`. A spec holds digests, and no path of the user's."""
