"""Every form that exists for a back end, so that the layers above need not know one."""
