"""The work of each row. A peer is timed only once its answers agree with ours."""
