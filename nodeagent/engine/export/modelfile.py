"""What Ollama needs to give a model its training prompt: as a Modelfile, and as fields of /api/create."""

from typing import Any

from nodeagent.engine.export import go_template, layout, vocabulary
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.exporting import ExportSpec

LEAST_CONTEXT = 2048
INEXACT = (
    "The student's template depends on more than Ollama's can express, so a long conversation may be laid "
    "out otherwise in Ollama than in training. llama-server uses the template itself."
)
NO_TOOLS = (
    "The student's template writes tools in a way that Ollama's cannot, so the Modelfile has none. "
    "llama-server uses the template itself, tools included."
)
HIDDEN_SYSTEM = (
    "The system prompt has characters that a Modelfile's SYSTEM cannot hold, so it is the default inside "
    "TEMPLATE. It works the same, but `ollama show --system` does not list it."
)


def request(renderer: Renderer, spec: ExportSpec, context: int) -> tuple[dict[str, Any], list[str]]:
    """Also returns notes on where Ollama falls short."""
    try:
        learned = layout.learn(
            renderer, renderer.decode([renderer.bos]) if vocabulary.adds_bos(renderer) else ""
        )
    except layout.UnreadableError as error:
        raise Refusal(
            "The student's template rewrites what is said in a way that Ollama's cannot, so no Modelfile "
            "would give the training prompt. Use the adapter GGUF with llama.cpp instead."
        ) from error
    hidden = not fits(spec.system)
    ends = [renderer.decode([token]) for token in dict.fromkeys([renderer.end, renderer.eos])]
    fields = {
        "template": go_template.write(learned, spec.system if hidden else ""),
        "system": "" if hidden else spec.system,
        "parameters": {
            "num_ctx": min(context, max(spec.max_length, LEAST_CONTEXT)),
            # As the exam answers. Ollama's own defaults sample, and penalise repeats.
            "temperature": 0,
            "repeat_penalty": 1,
            "stop": list(filter(fits, ends)),
        },
    }
    notes = {INEXACT: not learned.exact, NO_TOOLS: not learned.has_tools, HIDDEN_SYSTEM: hidden}
    return fields, [note for note, applies in notes.items() if applies]


def fits(text: str) -> bool:
    """Whether text comes out of a Modelfile's triple quotes as it went in. There is no way to escape."""
    return '""' not in text and all(c.isprintable() or c in "\n\t" for c in text)


def text(fields: dict[str, Any], spec: ExportSpec) -> str:
    parameters = dict(fields["parameters"])
    lines = [f"FROM ./{spec.file_name}", *(f'PARAMETER stop """{stop}"""' for stop in parameters.pop("stop"))]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    lines += [f'{name.upper()} """{fields[name]}"""' for name in ("system", "template") if fields[name]]
    return "\n".join(lines) + "\n"
