"""`matrix upgrade` and `matrix bounds`: the newest, or oldest, set of versions that passes."""
