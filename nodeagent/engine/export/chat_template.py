"""The Jinja template inside a merged file: the student's own, after a prelude that does what training did
around it."""

import gguf

from nodeagent.engine.tokens.rendering import Renderer

ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
SYSTEM = """
{%- if not messages or messages[0].role != "system" %}
  {%- set messages = [{"role": "system", "content": round_system}] + messages %}
{%- endif %}"""
# The same as rendering.spell_out_tools.
SPELLED_TOOLS = r"""
{%- set spelled = namespace(messages=[], text="", listing="") %}
{%- if tools %}
  {%- for tool in tools %}{% set spelled.listing = spelled.listing + (tool | tojson) + "\n" %}{% endfor %}
  {%- set spelled.listing = "<tools>\n" + spelled.listing + "</tools>" %}
  {%- if not messages or messages[0].role != "system" %}
    {%- set spelled.messages = [{"role": "system", "content": spelled.listing}] %}
  {%- endif %}
{%- endif %}
{%- for message in messages %}
  {%- set spelled.text = message.content or "" %}
  {%- if message.role == "tool" %}
    {%- set spelled.text = "<tool_response>\n" + spelled.text + "\n</tool_response>" %}
  {%- elif tools and loop.first and message.role == "system" %}
    {%- set spelled.text = spelled.text + "\n\n" + spelled.listing %}
  {%- endif %}
  {%- for call in message.tool_calls or [] %}
    {%- set name = call.function.name | tojson %}
    {%- set json = '{"name": ' + name + ', "arguments": ' + (call.function.arguments | tojson) + "}" %}
    {%- set spelled.text = spelled.text + ("\n" if spelled.text else "") %}
    {%- set spelled.text = spelled.text + "<tool_call>\n" + json + "\n</tool_call>" %}
  {%- endfor %}
  {%- set role = "user" if message.role == "tool" else message.role %}
  {%- set spelled.messages = spelled.messages + [{"role": role, "content": spelled.text}] %}
{%- endfor %}
{%- set messages = spelled.messages %}
{%- set tools = none %}"""
# llama-server leaves `tools` undefined or empty where transformers makes it none.
NO_TOOLS = """
{%- if not tools %}{% set tools = none %}{% endif %}"""


def quoted(text: str) -> str:
    return '"' + "".join(ESCAPES.get(c, c) for c in text) + '"'


def prelude(renderer: Renderer, system: str) -> str:
    tokens = {name: renderer.special_tokens.get(name, "") for name in ("bos_token", "eos_token")}
    # llama-server passes today's date, which would take the place of the fixed one that training had.
    values = {"enable_thinking": "false", "date_string": "not_defined"}
    values |= {name: quoted(token) for name, token in tokens.items()}
    if system:
        values["round_system"] = quoted(system)
    settings = "\n".join(f"{{%- set {name} = {value} %}}" for name, value in values.items())
    tools = NO_TOOLS if renderer.knows_tools else SPELLED_TOOLS
    return settings + (SYSTEM if system else "") + tools + '\n{{- "" }}'


def describe(writer: gguf.GGUFWriter, renderer: Renderer, system: str) -> None:
    named = renderer.template if isinstance(renderer.template, dict) else {"default": renderer.template}
    before = prelude(renderer, system)
    writer.add_chat_template([{"name": name, "template": before + text} for name, text in named.items()])
