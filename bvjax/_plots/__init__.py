"""What `bv.plot` draws. matplotlib is imported when first used."""
