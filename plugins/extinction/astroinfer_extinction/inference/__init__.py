"""Mode search and sampling for sightlines and maps."""
