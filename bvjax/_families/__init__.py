"""Families and links, their noise and their random draws."""
