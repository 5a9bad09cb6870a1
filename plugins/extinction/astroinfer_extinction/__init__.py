"""Reddening against distance, cloud distances and 3D dust maps for astroinfer."""
