"""What examining a module comes to."""

from dataclasses import dataclass

from nonlin.models.patch import Patch


class Unsuitable(Exception):
    """Why a module is left as it is, in words for the report."""


@dataclass(frozen=True)
class Verdict:
    """The patch for a module, if it gets one, and the words for the report."""

    formula: str | None
    reason: str
    patch: Patch | None = None
    # For an activation that a block may fuse with a product: a patch that lets it.
    as_gate: Patch | None = None
