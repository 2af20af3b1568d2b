"""The properties and plots of an activation, computed from its definition."""

from nonlin.atlas.report import Atlas, Catalogue, show

__all__ = ["Atlas", "Catalogue", "show"]
