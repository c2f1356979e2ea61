"""Finds config files: the user's own, and those that ship with the package."""

import os
from collections.abc import Sequence

from rnnt.errors import UserError, did_you_mean
from rnnt.system import files

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SHIPPED = next(  # In a wheel, or beside the package in a checkout.
    folder for parent in (_PACKAGE, os.path.dirname(_PACKAGE)) if os.path.isdir(folder := f"{parent}/configs")
)


def find_config(name: str, folders: Sequence[str], origin: str) -> str:
    """Returns the path of the first config file with a name.

    Args:
        name: An absolute or remote path, or one relative to a folder.
        folders: Where to look, in order, before the shipped configs. "" is the working folder.
        origin: The flag or line that asked for the file, for the error message.

    Raises:
        UserError: If no folder has the file.
    """
    for folder in (*folders, _SHIPPED, os.path.dirname(_SHIPPED)):
        path = files.resolve(name if files.is_remote(name) else os.path.join(folder, name))
        if files.exists(path) and not files.is_dir(path):
            return path
    raise UserError(
        f"{origin}: there is no config {name}.{did_you_mean(name, shipped_configs())} "
        "Correct the name, or add its folder with --gin_search_path."
    )


def is_shipped(path: str) -> bool:
    """Says whether a config file is one of those that ship with the package."""
    return os.path.realpath(path).startswith(os.path.realpath(_SHIPPED) + os.sep)


def shipped_configs() -> list[str]:
    """Returns the names of the configs that ship with the package, such as "demo.gin" and "losses/pruned.gin"."""
    return [os.path.relpath(path, _SHIPPED) for path in files.glob(f"{_SHIPPED}/**/*.gin")]


def is_in_base(origin: str) -> bool:
    """Says whether a binding's origin is a line of the shipped `base.gin`."""
    return os.path.realpath(origin.rpartition(", line ")[0]) == os.path.realpath(os.path.join(_SHIPPED, "base.gin"))


def shipped_summary(name: str) -> str:
    """Returns the comment on the first line of `name`, which is one of `shipped_configs()`."""
    return files.read_text(os.path.join(_SHIPPED, name)).splitlines()[0].removeprefix("# ")
