"""Pytrees, arrays and statuses, on which all else stands."""
