"""Write docs/catalogue.md and docs/reference.md from the definitions, signatures and commands."""

import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import typer

import nonlin
from nonlin.activations.registry import GATES
from nonlin.atlas import Atlas
from nonlin.atlas.facts import METHOD, Facts
from nonlin.cli.app import app

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `python tools/catalogue_page.py`. Edit the source, not this page. -->"

# The reference's sections, each with its guide and the modules whose names it lists.
SECTIONS = {
    "Pointwise activations": ("using.md#pointwise-activations", "nn.standard nn.extended"),
    "Gated units": ("using.md#gated-units", "activations.gated nn.gated"),
    "Norms and softmax": (
        "using.md#norms-and-softmax",
        "activations.norms activations.softmaxes nn.rows",
    ),
    "Cross-entropy": ("using.md#cross-entropy", "activations.losses nn.losses"),
    "Dropout": ("using.md#dropout", "activations.random nn.random"),
    "Projections": ("products.md", "activations.linear"),
    "Feed-forward blocks": ("using.md#feedforward", "nn.feed_forward"),
    "Defining and finding": (
        "formulas.md",
        "activations.activation activations.module activations.registry formula",
    ),
    "Swapping activations": ("swap.md", "models.swap models.swap_loading"),
    "Changing a model": ("accelerate.md", "models"),
    "Diagnosing": ("diagnose.md", "health"),
    "Showing": ("catalogue.md#nonlin-show", "atlas"),
    "Choosing": ("compare.md", "studies"),
}
COMMAND_GUIDES = {
    "accelerate": "accelerate.md#the-command",
    "bench": "benchmarks.md",
    "compare": "compare.md",
    "diagnose": "diagnose.md",
    "search": "compare.md",
    "show": "catalogue.md#nonlin-show",
}

INTRODUCTION = """\
Every built-in activation of one input, worked out from its definition. Norms, softmax, dropout,
maxout and clamped SwiGLU are in [Using the functions and modules](using.md).

## nonlin show

```sh
nonlin show                                     # list the catalogue
nonlin show gelu silu "x * tanh(softplus(x))"   # facts and plots, for names or formulas
nonlin show swish --set beta=2 --span 8         # other parameters, and x from -8 to 8
nonlin show swish swiglu --html curves.html     # an offline page, with sliders for parameters
nonlin show --json -- "-x * exp(-x**2)"         # `--` goes before a formula that starts with -
```

Up to eight activations share a pair of axes. In JSON, `null` stands for an infinite bound and for
a fact that does not exist. In Python, `nonlin.show` also takes your own functions and modules. A
notebook draws its result:

```python
import torch
import nonlin

wave = nonlin.activation(lambda x, beta=1.0: x + torch.sin(beta * x))
curves = nonlin.show(wave, "swish", torch.nn.ELU(), beta=2.0)
print(curves)
curves.save("curves.html")
```
"""
READING = (
    f"{METHOD} A feature much narrower than the samples' spacing, 1/256 where dense, can be "
    "missed, and where a formula cancels, as `(1 - cos(x)) / x**2` does near 0, its rounding noise "
    "can pass for a peak or a pole. Long constants are rounded to six digits. `ndtr` is the "
    "standard normal distribution function Φ. "
    "A gated unit is shown as a function of one input, activation(a x) · (b x)."
)


def catalogue() -> str:
    entries = Atlas([*nonlin.names(), *GATES]).entries
    columns = ["range", "mean output", "gain"]
    rows = [["name", *columns], ["---", "---", "--:", "--:"]]
    rows += [[f"[{e.name}](#{e.name})", *map(e.in_words().get, columns)] for e in entries]
    overview = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    parts = [INTRODUCTION, "## At a glance", textwrap.fill(READING, 100), overview, "## In detail"]
    return _page("Catalogue", [*parts, *map(_details, entries)])


def _details(entry: Facts) -> str:
    words = entry.in_words()
    lines = [f"### {entry.name}", "", _prose(words.pop("about")), ""]
    for label, text in words.items():
        if label in ("formula", "derivative"):
            is_whole = text == getattr(entry, label)
            text = f"`{text}`" if is_whole else f"long; see `nonlin show {entry.name} --json`"
        if label not in ("range", "mean output", "gain"):
            lines.append(f"- {label}: {text}")
    return "\n".join(lines)


def reference() -> str:
    lines = defaultdict(list)
    for package in (nonlin, nonlin.nn):
        for name in package.__all__:
            thing = getattr(package, name)
            if not inspect.ismodule(thing):
                section, guide = _place(thing)
                usage = f"{package.__name__}.{name}{_signature(thing)}"
                lines[section].append(_line(usage, guide, thing.__doc__))
    for name, command in typer.main.get_command(app).commands.items():
        usage = " ".join(["nonlin", name, *map(_usage, command.params)])
        lines["Commands"].append(_line(usage, COMMAND_GUIDES[name], command.help))
    sections = [
        f"## {title}\n\n" + "\n".join(lines[title])
        for title in ("Commands", *SECTIONS)
        if lines[title]
    ]
    opening = "Every public name and command, linked to its guide. `help()` and `--help` say more."
    return _page("Reference", [opening, *sections])


def _place(thing: Any) -> tuple[str, str]:
    if isinstance(thing, nonlin.Activation):
        return "Pointwise activations", f"catalogue.md#{thing.name}"
    for title, (guide, modules) in SECTIONS.items():
        if f"{thing.__module__}.".startswith(tuple(f"nonlin.{m}." for m in modules.split())):
            return title, guide
    raise LookupError(f"Add {thing.__module__} to SECTIONS in {__file__}.")


def _signature(thing: Any) -> str:
    """Without annotations, which differ between torch's versions."""
    if thing is nonlin.Activation or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return ""
    if thing.__init__ is torch.nn.Module.__init__:
        return "()"
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
    return str(inspect.Signature(bare, __validate_parameters__=False))


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = (parameter.metavar or parameter.name).upper()
        return name if parameter.required or "[" in name else f"[{name}]"
    flags = "/".join([max(parameter.opts, key=len), *parameter.secondary_opts])
    text = flags if parameter.is_flag else f"{flags} {parameter.metavar or parameter.name.upper()}"
    return text if parameter.required else f"[{text}]"


def _line(usage: str, guide: str, doc: str | None) -> str:
    if not doc:
        raise LookupError(f"{usage} has no docstring.")
    first_paragraph = " ".join(inspect.cleandoc(doc).split("\n\n")[0].split())
    return f"- [`{usage}`]({guide}): {_prose(first_paragraph)}"


def _prose(text: str) -> str:
    """A docstring's words, with its code spans kept and other markup escaped."""
    return re.sub(r"`[^`]*`|([*<\[])", lambda found: "\\" * bool(found[1]) + found[0], text)


def _page(title: str, parts: list[str]) -> str:
    return "\n\n".join([f"# {title}", NOTICE, *map(str.strip, parts)]) + "\n"


PAGES = {"catalogue.md": catalogue, "reference.md": reference}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write(), encoding="utf-8")
