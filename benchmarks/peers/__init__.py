"""What a capable user writes without bvjax. Nothing here is held back."""
