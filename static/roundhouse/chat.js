// The playground: asks one or two models the same thing, each with its own earlier answers.

const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const [conversation, composer, message] = ["conversation", "composer", "message"].map(byId);
const sides = [...document.querySelectorAll("[data-model]")].map((select) => ({ select, turns: [] }));
let answering = null;

// The documents of a stream of server-sent events, and its comments, which say what the answer waits for.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith(": ")) yield { status: line.slice(2) };
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("The stream broke off.");
}

function post(address, body, signal) {
  const headers = { "Content-Type": "application/json", "X-CSRFToken": document.forms.act.csrfmiddlewaretoken.value };
  return fetch(address, { method: "POST", headers, body, signal });
}

function offerFeedback(form, id) {
  form.hidden = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    const { name } = event.submitter;
    const given = name === "correct" ? { correction: form.correction.value } : { good: name === "good" };
    const said = await post(form.action, JSON.stringify({ id, ...given })).then((response) => response.json()).catch(() => null);
    const done = name === "correct" ? "Corrected." : `Marked as ${name}.`;
    form.querySelector("small").textContent = said ? (said.error?.message ?? done) : "The hub is not answering.";
  };
}

async function* ask(model, turns, signal) {
  const system = byId("system").value.trim();
  const body = JSON.stringify({
    model,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: byId("temperature").valueAsNumber, // an empty field travels as null
    max_tokens: byId("most").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await post(composer.action, body, signal);
  if (response.ok) return yield* events(response);
  if (response.status === 401) return yield { error: { message: "You are signed out. Reload the page to sign in." } };
  const refusal = await response.json();
  yield { error: refusal.error ?? { message: refusal.detail } };
}

// Keeps the newest words in view, unless the reader has scrolled up.
function following(change) {
  const page = document.documentElement;
  const atEnd = page.scrollHeight - scrollY - innerHeight < 60;
  change();
  if (atEnd) scrollTo(0, page.scrollHeight);
}

// Resolves to whether the model took the turn. One that it failed is left out of what it is told next.
async function reply(side, text, card, signal) {
  const [title, reasoning, words, bar, note, problem, feedback] = card.children;
  const turns = [...side.turns, { role: "user", content: text }];
  const began = performance.now();
  let finish = "";
  const show = ({ id, model, status, choices, usage, error }) => {
    if (model && !side.select.value.includes(":")) title.textContent = `Live: round ${model.split(":")[1]}`;
    const [choice] = choices ?? [];
    if (status) note.textContent = status;
    if (choice?.delta.reasoning_content) {
      reasoning.lastChild.append(choice.delta.reasoning_content);
      [reasoning.hidden, note.textContent] = [false, "Thinking"];
    }
    if (choice?.delta.content) {
      words.append(choice.delta.content);
      [bar.hidden, note.textContent] = [true, ""];
    }
    finish = choice?.finish_reason ?? finish;
    if (usage) {
      if (feedback) offerFeedback(feedback, id);
      const facts = [`${usage.completion_tokens} tokens`, `${((performance.now() - began) / 1000).toFixed(1)} s`];
      if (usage.completion_tokens === 1) facts[0] = "1 token";
      note.textContent = [...facts, ...(finish === "length" ? ["cut off at its limit"] : [])].join(" · ");
    }
    if (error) {
      [problem.hidden, note.textContent, problem.firstChild.textContent] = [false, "", error.message];
      problem.lastChild.hidden = error.code !== "no_machine";
    }
  };
  title.textContent = side.select.selectedOptions[0].textContent;
  try {
    for await (const event of ask(side.select.value, turns, signal)) following(() => show(event));
  } catch {
    if (signal.aborted) note.textContent = "Stopped";
    else show({ error: { message: "The hub is not answering. Send it again when the hub is back." } });
  }
  bar.hidden = true;
  card.setAttribute("aria-busy", "false");
  const took = problem.hidden && Boolean(finish || words.textContent);
  if (took) side.turns = [...turns, { role: "assistant", content: words.textContent }];
  return took;
}

function setAnswering(controller) {
  answering = controller;
  if (document.activeElement.matches("#send, #stop")) message.focus();
  [byId("send").hidden, byId("stop").hidden] = [Boolean(controller), !controller];
}

composer.onsubmit = async (event) => {
  event.preventDefault();
  const text = message.value;
  if (answering || !text.trim()) return;
  const [exchange, controller] = [copyOf("exchange"), new AbortController()];
  exchange.firstChild.textContent = text;
  conversation.append(exchange);
  [byId("hint").hidden, message.value] = [true, ""];
  setAnswering(controller);
  const asked = sides.filter((side) => side.select.value);
  const replies = asked.map((side) => reply(side, text, exchange.lastChild.appendChild(copyOf("reply")), controller.signal));
  scrollTo(0, document.documentElement.scrollHeight);
  const taken = await Promise.all(replies);
  if (!taken.includes(true) && exchange.isConnected) message.value ||= text; // ready to be sent again
  if (!asked.includes(sides[1])) sides[1].turns = sides[0].turns; // a model that joins later knows what was said
  setAnswering(null);
};

message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
};
addEventListener("keydown", (event) => event.key === "Escape" && answering?.abort());
byId("stop").onclick = () => answering?.abort();
byId("restart").onclick = () => {
  answering?.abort();
  for (const index of sides.keys()) sides[index] = { select: sides[index].select, turns: [] };
  conversation.replaceChildren();
  byId("hint").hidden = false;
  message.focus();
};
sides[0].select.onchange = ({ target }) => (byId("line").textContent = `roundhouse chat ${target.value} 'Hello'`);
