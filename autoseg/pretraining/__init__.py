"""Pretraining on generated volumes, which gives the 3D networks their first weights."""
