"""What an activation looks like, worked out from its definition."""

from nonlin.atlas.report import Atlas, Catalogue, show

__all__ = ["Atlas", "Catalogue", "show"]
