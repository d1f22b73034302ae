"""Writes a layout as the Go template that Ollama takes. Every piece of text is a quoted string, so nothing in
a student's template or a system prompt can act as template or as Modelfile."""

from collections.abc import Iterator
from textwrap import indent

from nodeagent.engine.export.layout import Layout, Situation, Slot, Step

CONDITIONS = {
    "tools": "$.Tools",
    "system": "$system",
    "recent": "ge $i $question",
    "final": "eq (len (slice $.Messages $i)) 1",
}
TEXTS = {"system": "$system", "content": ".Content", "name": ".Function.Name"}
ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}

# Go's templates have no functions for these. `len (slice X 1)` is their way to say one less than the length.
TRIMMED = r"""
{{- define "trimmed" }}
  {{- if . }}
    {{- $last := len (slice . 1) }}
    {{- if eq (slice . 0 1) " " "\n" "\t" "\r" }}{{ template "trimmed" slice . 1 }}
    {{- else if eq (slice . $last) " " "\n" "\t" "\r" }}{{ template "trimmed" slice . 0 $last }}
    {{- else }}{{ . }}{{ end }}
  {{- end }}
{{- end }}"""
# Go's JSON has no spaces and escapes <, > and &. This rewrites it as Python's, which training saw.
JSON = r"""
{{- define "NAME" }}
  {{- $json := . }}{{ $inside := false }}{{ $skip := "" }}{{ $line := "LINE" }}
  {{- range $at := len $json }}
    {{- $rest := slice $json $at }}{{ $c := slice $rest 0 1 }}
    {{- if $skip }}{{ $skip = slice $skip 1 }}
    {{- else if eq $c "\\" }}
      {{- $skip = slice $rest 1 2 }}{{ if eq $skip "u" }}{{ $skip = slice $rest 1 6 }}{{ end }}
      {{- if eq $skip "u003c" }}<{{ else if eq $skip "u003e" }}>{{ else if eq $skip "u0026" }}&
      {{- else }}{{ $c }}{{ $skip }}{{ end }}
    {{- else if eq $c "\"" }}{{ $c }}{{ $inside = not $inside }}
    {{- else if $inside }}{{ $c }}
    {{- else if eq $c ":" }}{{ ": " }}
    {{- else if eq $c "," }},{{ or $line " " }}BRACKETS
    {{- else }}{{ $c }}{{ end }}
  {{- end }}
{{- end }}"""
BRACKETS = r"""
    {{- else if eq $c "{" "[" }}{{ $c }}
      {{- if eq (slice $rest 1 2) "}" "]" }}{{ $skip = slice $rest 1 2 }}{{ $skip }}
      {{- else }}{{ $line = printf "%s%WIDTHs" $line "" }}{{ $line }}{{ end }}
    {{- else if eq $c "}" "]" }}{{ $line = slice $line 0 (len (slice $line WIDTH)) }}{{ $line }}{{ $c }}"""
# Ollama puts `required` before `properties`; people, and so training data, put it after.
TOOL = r"""
{{- $p := .Function.Parameters }}{{ $more := "" }}
{{- if $p.Required }}{{ $more = printf `,"required":%s` (json $p.Required) }}{{ end }}
{{- if $p.Defs }}{{ $more = printf `%s,"$defs":%s` $more (json $p.Defs) }}{{ end }}
{{- $properties := "{}" }}{{ if $p.Properties }}{{ $properties = json $p.Properties }}{{ end }}
{{- $parameters := printf `{"type":%s,"properties":%s%s}` (json $p.Type) $properties $more }}
{{- $about := printf `"name":%s` (json .Function.Name) }}
{{- with .Function.Description }}{{ $about = printf `%s,"description":%s` $about (json .) }}{{ end }}
{{- template "NAME" printf `{"type":"function","function":{%s,"parameters":%s}}` $about $parameters }}"""


def quoted(text: str) -> str:
    """A Modelfile drops characters that do not print, and three quotation marks would end its value."""
    return '"' + "".join(ESCAPES.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text) + '"'


def write(layout: Layout, system: str = "") -> str:
    """`system` is the default system prompt, for one that a Modelfile's SYSTEM cannot hold."""
    return "\n".join(Writer(layout).lines(system))


class Writer:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.definitions: dict[str, str] = {}

    def lines(self, system: str) -> Iterator[str]:
        yield action(f"$system := or .System {quoted(system)}" if system else "$system := .System")
        yield action('$after := "start"') + "{{ $question := 0 }}"
        yield (
            action("range $i, $_ := .Messages")
            + '{{ if eq .Role "user" }}{{ $question = $i }}{{ end }}{{ end }}'
        )
        if self.layout.has_tools:
            yield action("/* Ollama reads from this how a call begins. */")
            yield action("if and false .ToolCalls") + self.call_tag() + "{{ end }}"
        yield action("range $i, $_ := .Messages")
        yield from nested(self.message())
        yield action("end")
        # A conversation that ends with an answer is to be continued.
        yield from choice([('eq $after "user" "result"', self.decision("ask", self.layout.steps["ask"]))])
        yield from (text.strip() for text in self.definitions.values())

    def call_tag(self) -> str:
        tag = self.layout.call_tag.partition("{")[0].strip()
        return tag if tag and quoted(tag) == f'"{tag}"' else "{ "

    def message(self) -> list[str]:
        branches = [('eq .Role "user"', self.piece("user"))]
        if self.layout.has_tools:
            calls = [action("range .ToolCalls"), *nested(self.piece("call")), action("end")]
            branches.append((".ToolCalls", choice([(".Content", self.piece("aside"))]) + calls))
            branches.append(('eq .Role "tool"', self.piece("result")))
        return choice([*branches, ('eq .Role "assistant"', self.piece("answer"))])

    def piece(self, kind: str) -> list[str]:
        steps = self.layout.steps.get(kind)
        return [*self.decision(kind, steps), action(f'$after = "{kind}"')] if steps else []

    def decision(self, kind: str, steps: dict[Situation, Step]) -> list[str]:
        """Asks only what the student's template was seen to care about."""
        if len(set(steps.values())) == 1:
            return self.step(kind, next(iter(steps.values())))
        name = needed(steps)[0]
        outcomes: dict[tuple[str, ...], list[str | bool]] = {}
        for value in sorted({getattr(situation, name) for situation in steps}, reverse=True):
            subset = {
                situation: step for situation, step in steps.items() if getattr(situation, name) == value
            }
            outcomes.setdefault(tuple(self.decision(kind, subset)), []).append(value)
        if name == "after":  # the most common outcome also serves for what was never seen
            outcomes = dict(sorted(outcomes.items(), key=lambda item: (len(item[1]), item[1] != ["start"])))
        *branches, (_, otherwise) = [
            (condition(name, values), list(lines)) for lines, values in outcomes.items()
        ]
        return choice(branches, otherwise)

    def step(self, kind: str, step: Step) -> list[str]:
        return [line for part in step for line in self.part(kind, part)]

    def part(self, kind: str, part: str | Slot) -> list[str]:
        if isinstance(part, str):
            return [action(quoted(part))]
        if part.name == "tools":
            tool = f"tool{part.indent or ''}"
            self.definitions[tool] = "\n".join(
                [
                    action(f'define "{tool}"'),
                    *nested([TOOL.strip().replace("NAME", self.json(part))]),
                    action("end"),
                ]
            )
            each = (
                f'{{{{ if $n }}}}{{{{ {quoted(part.separator)} }}}}{{{{ end }}}}{{{{ template "{tool}" . }}}}'
            )
            return [action("range $n, $_ := $.Tools") + each + "{{ end }}"]
        if part.name == "arguments":
            return [action(f'template "{self.json(part)}" print .Function.Arguments')]
        value = TEXTS.get(part.name) or (".ID" if kind == "call" else ".ToolCallID")
        if part.style == "trimmed":
            self.definitions["trimmed"] = TRIMMED
            return [action(f'template "trimmed" {value}')]
        return [action(f'template "{self.json(part)}" json {value}' if part.style == "quoted" else value)]

    def json(self, slot: Slot) -> str:
        name = f"json{slot.indent or ''}"
        brackets = BRACKETS.replace("WIDTH", str(slot.indent)) if slot.indent else ""
        text = JSON.replace("NAME", name).replace("LINE", "\\n" if slot.indent else "")
        self.definitions[name] = text.replace("BRACKETS", brackets)
        return name


def needed(steps: dict[Situation, Step]) -> list[str]:
    """The parts of a situation that together tell the steps apart."""
    names = list(Situation._fields)
    for name in reversed(Situation._fields):
        others = [other for other in names if other != name]
        seen: dict[tuple[object, ...], Step] = {}
        keyed = (
            (tuple(getattr(situation, other) for other in others), step) for situation, step in steps.items()
        )
        if all(seen.setdefault(key, step) == step for key, step in keyed):
            names = others
    return names


def condition(name: str, values: list[str | bool]) -> str:
    return CONDITIONS.get(name) or "eq $after " + " ".join(f'"{value}"' for value in values)


def action(text: str) -> str:
    return f"{{{{- {text}}}}}" if text.startswith("/*") else f"{{{{- {text} }}}}"


def nested(lines: list[str]) -> list[str]:
    return [indent(line, "  ") for line in lines]


def choice(branches: list[tuple[str, list[str]]], otherwise: list[str] | None = None) -> list[str]:
    lines = []
    for index, (test, body) in enumerate(branches):
        lines += [action(f"{'else if' if index else 'if'} {test}"), *nested(body)]
    if otherwise:
        lines += [action("else"), *nested(otherwise)]
    return [*lines, action("end")]
