"""Folding a reducer over chunks of replicates, on cores, devices and hosts."""
