"""Growing a regression tree a whole level at a time, with exact splits."""
