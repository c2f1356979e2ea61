"""Lists the shipped configs, or the components that gin knows with their settings and defaults.

examples:
  rnnt list                     the configs
  rnnt list components          every component's settings
  rnnt list ConformerEncoder    one component, with what its settings mean
"""

import argparse
import inspect
import sys
import textwrap
from collections.abc import Sequence

from rnnt.cli import command


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `rnnt list` with the words `argv`, by default those of this process, and returns the exit code."""
    flags = command.parser("list", __doc__)
    flags.add_argument("what", nargs="?", default="configs", help="configs (default), components, or a component")
    return command.run(flags, _list, argv)


def _list(flags: argparse.Namespace) -> None:
    from rnnt.config import parser, registry

    if flags.what == "configs":
        names = sorted(parser.shipped_configs(), key=lambda name: ("/" in name, name))
        width = max(map(len, names))
        for name in names:
            print(f"{name:{width}}  {parser.shipped_summary(name)}")
        return
    import rnnt.runners  # noqa: F401  # Registers every component.

    list_all = flags.what == "components"
    names = sorted(registry.registered_names()) if list_all else [flags.what]
    for name in names:
        about = inspect.getdoc(registry.component(name)) or ""
        if list_all:
            about = about.split("\n\n")[0]
        print(textwrap.indent(about, "# ", lambda line: True))
        for setting in registry.signature(name).values():
            print(_binding(name, setting))
        print()


def _binding(name: str, setting: inspect.Parameter) -> str:
    if setting.default is setting.empty:
        return f"# {name}.{setting.name} has no default: a config or the component's owner gives it."
    if repr(setting.default) == "<factory>":
        return f"# {name}.{setting.name} is built with its own defaults."
    value = f"@{setting.default.__name__}" if isinstance(setting.default, type) else repr(setting.default)
    return f"{name}.{setting.name} = {value}"


if __name__ == "__main__":
    sys.exit(main())
