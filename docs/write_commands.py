"""Write the part of commands.md that comes from the commands' own help.

python docs/write_commands.py
"""

from pathlib import Path

import typer

from hcm_monitor.cli import app

PAGE = Path(__file__).with_name("commands.md")
MARK = "<!-- From here on, write_commands.py writes this page. -->"
SHARED_FROM = 4  # commands; an option that so many have is described once


def spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar + ("..." if parameter.nargs < 0 else "")
    return " ".join(filter(None, [parameter.opts[0], parameter.metavar]))


def row(parameter):
    meaning = parameter.help.removesuffix(".")
    if parameter.default not in (None, False, ""):
        meaning += f". Default: `{parameter.default}`"
    name = spelling(parameter).replace("|", "\\|")
    return f"| `{name}` | {meaning} |"


def table(rows):
    return "\n".join(["| Option | Meaning |", "|---|---|", *rows])


def section(name, command, shared):
    required = [spelling(each) for each in command.params if each.required]
    optional = [f"[{spelling(each)}]" for each in command.params if not each.required]
    usage = " ".join(["hcm-monitor", name, *required, *optional])
    paragraphs = [" ".join(text.split()) for text in command.help.split("\n\n")]
    described = [text for text in paragraphs if not text.startswith("Example:")]
    own = [row(each) for each in command.params if row(each) not in shared]
    return "\n\n".join([f"## {name}", f"`{usage}`", *described, *([table(own)] if own else [])])


def whole_page():
    commands = typer.main.get_command(app).commands
    rows = [row(each) for command in commands.values() for each in command.params]
    shared = [each for each in dict.fromkeys(rows) if rows.count(each) >= SHARED_FROM]
    sections = [section(name, command, shared) for name, command in commands.items()]
    by_hand = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return by_hand + "\n\n".join([MARK, "## Shared options", table(shared), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(whole_page(), encoding="utf-8")
