"""Writes docs/options.md from the command line's own help: python docs/generate_options.py"""

from pathlib import Path

from typer import Context
from typer.main import get_command

from kernelagent.cli.commands import app

PAGE = Path(__file__).with_name("options.md")


def render() -> str:
    commands, takers = [], {}
    for name, command in get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        commands.append([" ".join(["kernelagent", name, *(each.metavar for each in arguments)]), command.help])
        for each in command.params:
            record = (each.metavar, each.help) if each in arguments else each.get_help_record(Context(command))
            takers.setdefault(record, []).append(name)
    options = [
        [usage, "all" if len(names) == len(commands) else ", ".join(names), meaning]
        for (usage, meaning), names in takers.items()
    ]
    return (
        "# Commands and options\n\n`python docs/generate_options.py` writes this page from `--help`.\n\n"
        f"{table(['Command', 'Meaning'], commands)}\n{table(['Argument or option', 'For', 'Meaning'], options)}"
    )


def table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *([f"`{usage}`", *rest] for usage, *rest in rows)]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


if __name__ == "__main__":
    PAGE.write_text(render())
