"""Machines that the hub starts on a platform, and sees to the end of, so that nothing keeps billing."""
