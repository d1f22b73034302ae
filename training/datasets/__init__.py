"""Datasets on the hub: importing them, and what an owner does with them."""
