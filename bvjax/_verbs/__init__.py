"""The verbs: what is fitted to each replicate, and what is summed."""
