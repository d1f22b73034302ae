"""Tells people what happened to rounds, through Apprise, at destinations that staff allow."""
