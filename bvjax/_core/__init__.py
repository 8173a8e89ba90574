"""Plain mathematics and the containers that every other layer shares."""
