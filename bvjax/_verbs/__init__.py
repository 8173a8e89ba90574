"""The verbs, and the replicate engine that they run on."""
