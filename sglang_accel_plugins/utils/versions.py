"""Versions of installed packages, found without importing them."""

from importlib import metadata


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def installed_versions(*distributions: str) -> dict[str, str | None]:
    return {name: installed_version(name) for name in distributions}
