"""Files and artefacts by content on one node's disk, and `gc`. All of it can be made again."""
