"""Write the pages that are made from the code: `python -m docs.generate`."""

from pathlib import Path

from rfpad.histories.default import RfpadBehavior
from rfpad.histories.returnn.keys import pin_line
from rfpad.histories.returnn_torch import ReturnnTorchBehavior

_NOTICE = "<!-- Made by `python -m docs.generate`. Edit the code, not this page. -->"


def flags_page() -> str:
    lead = (
        "Version 1 has every flag off, and each later version turns one on. `rfpad explain FLAG` "
        "prints the same, for other toolkits' flags too."
    )
    sections = [f"{_NOTICE}\n# Flags", lead]
    for flag in RfpadBehavior.flags.values():
        aliases = "".join(f" Also spelt `{alias}`." for alias in flag.aliases)
        sections += [
            f"## `{flag.name}`",
            f"On from version {flag.since}.{aliases}",
            f"- **Off:** {flag.off}\n- **On:** {flag.on}\n- **Why:** {flag.why}",
        ]
    return "\n\n".join(sections) + "\n"


def returnn_page() -> str:
    lead = (
        "Each row is one change. The last column is the line of a config that keeps the old "
        "result or, where RETURNN has no key for it, the step to take in your code. "
        "[Upgrade a RETURNN model](returnn.md) shows how to find the rows that affect you."
    )
    rows = ["| Version | Flag | Before | From then on | To keep the old result |", "|---" * 5 + "|"]
    for flag in sorted(ReturnnTorchBehavior.flags.values(), key=lambda each: each.since):
        keep = flag.keep or f"`{pin_line(flag.name, flag.old)}`"
        if flag.umbrella:
            keep = "Use the keys of the single functions, in the next rows."
        rows.append(f"| {flag.since} | `{flag.name}` | {flag.off} | {flag.on} | {keep} |")
    return f"{_NOTICE}\n# RETURNN's versions\n\n{lead}\n\n" + "\n".join(rows) + "\n"


GENERATED = {"flags.md": flags_page, "toolkits/returnn-versions.md": returnn_page}

if __name__ == "__main__":
    for page, make in GENERATED.items():
        (Path(__file__).parent / page).write_text(make())
