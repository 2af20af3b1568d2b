"""Optional dependencies."""

from importlib.util import find_spec


def require(extra: str, *packages: str) -> None:
    """Raise unless these packages of an extra are installed. The default is the extra's name."""
    if missing := [name for name in packages or [extra] if find_spec(name) is None]:
        raise ImportError(
            f'This needs {" and ".join(missing)}. In a clone of nonlin: pip install ".[{extra}]"'
        )
