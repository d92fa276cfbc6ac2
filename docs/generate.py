"""Write the pages that are made from the code: `python -m docs.generate`."""

from pathlib import Path

from rfpad.histories.default import RfpadBehavior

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


GENERATED = {"flags.md": flags_page}

if __name__ == "__main__":
    for page, make in GENERATED.items():
        Path(__file__).with_name(page).write_text(make())
