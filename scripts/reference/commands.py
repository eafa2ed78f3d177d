"""Every command and flag, in the words of its `--help`."""

import re
from collections.abc import Iterator
from typing import Any

from busload import cli
from scripts.reference.markdown import names

_JOBS = ("embed", "generate", "classify", "run")
_EXPLAINED_ONCE = {"--redis-url", "--json", "--kind"}
_AS_FOR_THE_WORKER = "As for the worker."


def commands() -> str:
    found = {name: cli._build(name).commands[name] for name in cli._build("").commands}
    jobs = {name: found[name] for name in _JOBS}
    sections = []
    for name, command in found.items():
        if name == _JOBS[0]:
            sections.append(_jobs(jobs))
        elif name not in _JOBS:
            sections.append(f"## busload {name}\n\n{_command(name, command, found['worker'])}")
    return "\n\n".join(sections)


def _command(name: str, command: Any, worker: Any) -> str:
    if hasattr(command, "commands"):
        return "\n".join(_subcommands(name, command))
    shared = {} if command is worker else {flag.name: flag.help for flag in _flags(worker)}
    inherited = [flag for flag in _flags(command) if flag.help in (_AS_FOR_THE_WORKER, shared.get(flag.name))]
    lines = [_item(flag) for flag in _flags(command) if flag not in inherited]
    if inherited:
        lines.append(f"- {names(flag.opts[0] for flag in inherited)}: {_AS_FOR_THE_WORKER}")
    return f"{_prose(command.help)}\n\n" + "\n".join(lines)


def _subcommands(name: str, group: Any) -> Iterator[str]:
    for subname, command in group.commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        usage = [each.name.upper() if each.required else f"[{each.name.upper()}]" for each in arguments]
        yield f"- `{' '.join([name, subname, *usage])}`: {_prose(command.help)}"
        yield from (f"  {_item(flag)}" for flag in _flags(command))


def _jobs(jobs: dict[str, Any]) -> str:
    """The jobs have most flags in common, so each flag stands once, under the jobs that take it."""
    takers: dict[str, list[str]] = {}
    for name, command in jobs.items():
        for flag in _flags(command):
            takers.setdefault(_item(flag), []).append(name)
    groups: dict[str, list[str]] = {}
    for item, commands in sorted(takers.items(), key=lambda entry: -len(entry[1])):
        groups.setdefault(names(f"busload {name}" for name in commands), []).append(item)
    return "\n\n".join(["## File jobs", *(f"{who}:\n\n" + "\n".join(items) for who, items in groups.items())])


def _flags(command: Any) -> list[Any]:
    options = (each for each in command.params if each.param_type_name == "option")
    return [option for option in options if option.opts[0] not in _EXPLAINED_ONCE]


def _item(flag: Any) -> str:
    # TEXT, N and SIZE say no more than the flag's own name does.
    value = "" if flag.metavar in (None, "TEXT", "N", "SIZE") else f" {flag.metavar}"
    default = flag.show_default if isinstance(flag.show_default, str) else flag.default
    spellings = names(f"{spelling}{value}" for spelling in (*flag.opts, *flag.secondary_opts))
    return f"- {spellings}: {_prose(flag.help)}" + (f" Default: {default}." if default else "")


def _prose(help_text: str) -> str:
    """Marks the flags and variables in a help text as code."""
    code = r"`[^`]*`|--[a-z-]+|BUSLOAD_[A-Z_*]+|'\*'"
    return re.sub(code, lambda match: f"`{match[0].strip('`')}`", " ".join(help_text.split()))
